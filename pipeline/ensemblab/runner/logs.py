"""A stage's log, as the driver reads it while a worker writes it."""

import re
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ensemblab.errors import explain
from ensemblab.study import Study

NEWS = re.compile(r"warning:|\S+: (on |runs eagerly)")


@dataclass
class Log:
    path: Path
    read: int = 0

    @classmethod
    def of(cls, study: Study, experiment: str | None, stage: str) -> "Log":
        return cls(study.state / "logs" / (experiment or "") / (re.sub(r"[^\w@.-]", "_", stage) + ".log"))

    def clear(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_bytes(b"")

    def news(self) -> list[str]:
        """The whole lines since the last look that cannot wait: a job's device, its eager mode, and warnings."""
        text = b""
        with suppress(OSError), self.path.open("rb") as file:
            file.seek(self.read)
            text = b"".join(file.read().rpartition(b"\n")[:2])
        self.read += len(text)
        return [line for line in text.decode(errors="replace").splitlines() if NEWS.match(line)]

    def failure(self, cause: str) -> tuple[str, str]:
        """The stage's own message; else `cause`, with its last lines."""
        lines = []
        with suppress(OSError), self.path.open(encoding="utf-8", errors="replace") as file:
            lines = [line.rstrip() for line in deque(file, 12)]
        own = [line for line in lines if line and not line.startswith("ERROR: failed to reproduce")]
        if own and own[-1].startswith("error: "):
            return f"{own[-1].removeprefix('error: ')} (log: {self.path})", ""
        try:
            with self.path.open("a", encoding="utf-8") as file:
                print(cause, file=file)
        except OSError as error:  # so the stage could not say why either
            return str(explain(error)), ""
        return f"{cause} (log: {self.path})", "".join(f"\n    {line}" for line in lines)
