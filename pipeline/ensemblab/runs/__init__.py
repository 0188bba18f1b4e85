"""The run folder's format, written and read in one place."""
