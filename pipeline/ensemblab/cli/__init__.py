"""The `ensemblab` command."""
