"""Bring a study that an earlier version made to this one."""
