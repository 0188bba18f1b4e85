"""Finished runs on shifted and unfamiliar images. Nothing here trains."""
