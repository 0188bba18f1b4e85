"""Tuning: the data that a trial sees, and the choice among the trials. plan/searches.py lays them out."""
