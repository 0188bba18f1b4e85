"""How torch's CPU threads wait. It has to be set before torch is imported."""

import os


def wait_politely() -> None:
    """OpenMP's idle threads spin. Beside another busy process they starve the one that has work, many times over."""
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
