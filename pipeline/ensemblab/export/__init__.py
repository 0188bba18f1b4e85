"""Exported models, and predictions from them."""
