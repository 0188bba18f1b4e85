"""How torch's CPU threads wait. OpenMP reads this once, so it has to be set before torch is imported."""

import os


def wait_politely() -> None:
    """Spin briefly, to bridge the gap between two operations, and then sleep.

    Sleeping at once costs a wake-up for each operation. OpenMP's own 300,000 spins starve the thread that has work
    whenever another process is busy.
    """
    if not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys():
        os.environ.update(OMP_WAIT_POLICY="PASSIVE", GOMP_SPINCOUNT="10000")
