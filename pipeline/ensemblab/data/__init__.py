"""Prepared data: its format on disk, and batches of it on the device."""
