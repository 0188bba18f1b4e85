"""One file for each method: what it adds to the loop."""
