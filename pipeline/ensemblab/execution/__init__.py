"""Parallel runs and sweeps: everything that touches DVC or Dask."""
