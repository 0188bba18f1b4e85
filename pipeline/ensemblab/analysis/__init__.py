"""Metrics and statistics, computed from saved logits."""
