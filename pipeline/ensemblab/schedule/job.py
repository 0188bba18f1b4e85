"""What a worker does with a job."""

from filelock import Timeout

from ensemblab.config.numerics import Numerics, require_planned_code, source_digest
from ensemblab.config.specs import OWN, DataSpec, Job
from ensemblab.errors import Diverged
from ensemblab.methods.predictors import method_of
from ensemblab.runs.folder import read_run
from ensemblab.runs.store import Store
from ensemblab.study import Study
from ensemblab.training.job import run_job


def train_and_store(study: Study, job: Job, data: DataSpec, key: str, source: str) -> None:
    """`source` is the digest of the package in which the driver found the job's revisions."""
    store = Store(study)
    lock = store.lock(key)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        print(f"{job.name}: waiting for another process that is training this job")
    with lock:
        if store.read(store.folder / key):
            return
        method = method_of(study, job)
        if job.code.startswith(OWN) or source != source_digest():  # once it is imported, no edit can reach this job
            require_planned_code(study, Numerics(study), job)
        try:
            run_job(study, job, data, method)
        except Diverged as error:  # a result like any other
            print(f"{error} It is recorded as diverged.")
        store.add(read_run(study.run(job.name)))
