"""Make a study, size it, and bring it to a new version."""
