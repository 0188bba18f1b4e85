"""How many jobs share a GPU. A small network does not fill one, so jobs are added for as long as that pays."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ensemblab.schedule.placement import memory_share

MOST = 4
GAIN = 1.1  # the least that one more job must multiply the GPU's epochs a second by
SECONDS, EPOCHS = 20.0, 10  # a measurement takes at least so long, and so many epochs for each job
MEMORY = 0.8  # the share that the jobs may be expected to fill


@dataclass
class Sharing:
    """For the jobs of one data set and model on one GPU. `limit` is how many may run at once."""

    gpu: str
    limit: int = 1
    was_shared: bool = False
    _settled: bool = False
    _speed: float = 0.0  # with one job fewer
    _began: float | None = None
    _epochs: int = 0
    _seen: Mapping[str, int] = field(default_factory=dict)

    def observe(self, now: float, running: Mapping[str, int]) -> None:
        """`running` has the epochs that each job has trained since it started."""
        self._epochs += sum(epochs - self._seen.get(name, 0) for name, epochs in running.items())
        self._seen = running
        if self._settled or len(running) < self.limit:
            self._began = None
        elif self._began is None:  # a job's first epoch, which compiles, says nothing of its speed
            self._began, self._epochs = now if all(running.values()) else None, 0
        elif now - self._began >= SECONDS and self._epochs >= EPOCHS * self.limit:
            self._decide(self._epochs / (now - self._began))

    def _decide(self, speed: float) -> None:
        if speed < GAIN * self._speed:
            self.limit, self._settled = self.limit - 1, True
        elif self.limit < MOST and memory_share(self.gpu) * (self.limit + 1) / self.limit <= MEMORY:
            self.limit, self.was_shared, self._speed, self._began = self.limit + 1, True, speed, None
        else:
            self._settled = True

    def stop(self) -> None:
        self.limit, self._settled = 1, True
