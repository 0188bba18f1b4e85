"""From built-in data sets and users' files to prepared arrays."""
