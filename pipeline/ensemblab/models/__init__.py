"""Architectures, split heads and the STE layer."""
