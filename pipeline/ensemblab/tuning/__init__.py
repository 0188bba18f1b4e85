"""Tuning: which settings to try next, which trial wins, and the images that a trial sees."""
