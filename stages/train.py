"""Train the job named on the command line, from its spec in plan/."""

import gc
import os
import signal
import sys
import threading
import time
from contextlib import suppress

import psutil

from ensemblab.config.specs import DataSpec, Job
from ensemblab.errors import plain_errors
from ensemblab.results.folder import write_skipped
from ensemblab.study import Study
from ensemblab.threads import wait_politely
from ensemblab.tracking.follower import following


def train(study: Study, name: str) -> None:
    spec = study.job_spec(name).read_text(encoding="utf-8")
    if spec.strip() == "null":
        write_skipped(study.run(name))
        return
    with following(study, tie_to_dvc() if "DVC_STAGE" in os.environ else None):
        job = Job.model_validate_json(spec)
        data = DataSpec.model_validate_json(study.data_spec(job.dataset).read_bytes())
        gc.disable()  # importing torch makes many objects and no garbage
        from ensemblab.methods import method_class
        from ensemblab.training.job import run_job

        gc.freeze()
        gc.enable()
        run_job(study, job, data, method_class(job))


def tie_to_dvc() -> int:
    """Return DVC's process id, and stop when it goes: it passes no SIGTERM on, and would never record this job."""
    child = psutil.Process()
    shell = child.parent()
    if shell and shell.name() in ("sh", "dash") and shell.cmdline()[1:2] == ["-c"]:  # these stay in between
        child = shell
    dvc: int = child.ppid()

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            while child.ppid() == dvc:
                time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
    return dvc


if __name__ == "__main__":
    wait_politely()
    with plain_errors():
        for stop in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop, signal.default_int_handler)
        train(Study.here(), sys.argv[1])
