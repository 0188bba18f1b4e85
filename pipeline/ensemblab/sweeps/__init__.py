"""A grid of parameters, run as DVC experiments and ranked."""
