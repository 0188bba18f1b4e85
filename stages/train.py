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
from ensemblab.tracking.follower import following


def train(study: Study, name: str) -> None:
    spec = (study.plan / "jobs" / f"{name}.json").read_text(encoding="utf-8")
    if spec.strip() == "null":
        write_skipped(study.run(name))
        return
    with following(study):  # first, so that MLflow loads on another core while torch does on this one
        job = Job.model_validate_json(spec)
        data = DataSpec.model_validate_json((study.plan / "data" / f"{job.dataset}.json").read_bytes())
        gc.disable()  # importing torch makes many objects and no garbage
        from ensemblab.methods import method_class
        from ensemblab.training.job import run_job

        gc.freeze()
        gc.enable()
        run_job(study, job, data, method_class(job))


def stop_with_parent() -> None:
    """DVC does not pass SIGTERM on, and a job that outlived it would train for nothing.

    Some shells stay between DVC and its command, and then it is their parent that counts.
    """
    with suppress(psutil.Error):
        child = psutil.Process()
        if (shell := child.parent()) and shell.cmdline()[1:2] == ["-c"] and shell.name() in ("sh", "dash"):
            child = shell
        parent = child.ppid()
        while child.is_running() and child.ppid() == parent:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    with plain_errors():
        for stop in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop, signal.default_int_handler)
        if "DVC_STAGE" in os.environ:
            threading.Thread(target=stop_with_parent, daemon=True).start()
        train(Study.here(), sys.argv[1])
