"""The report's tables: what each holds, and how any of them is written."""
