"""Tuning in MLflow: a run for each arm's search, which `places` nests the arm's trials under."""

import hashlib

from ensemblab.config.choices import read_choices
from ensemblab.config.specs import Plan
from ensemblab.study import Study
from ensemblab.tracking.mirror import create, update
from ensemblab.tracking.store import Store
from ensemblab.tracking.tags import TRIALS, TUNING
from ensemblab.tracking.workspace import stored_uid


def mirror_searches(study: Study, store: Store, plan: Plan, experiment: str | None) -> int:
    """One run for each different set of trials, with the winner's settings and scores. Returns the updates."""
    choices, changed = read_choices(plan, study), 0
    for search in (search for search in plan.searches if search.arm in choices):
        tutors = [job for job in plan.tutors if plan.search_for(job) == search]
        uids = [stored_uid(study, job.name) for job in (*search.trials, *tutors)]
        if None in uids:  # a clone that has not pulled them
            continue
        tuned, listed = choices[search.arm], " ".join(map(str, uids))
        uid, best = hashlib.sha256(f"{tuned.digest} {listed}".encode()).hexdigest()[:32], tuned.trials[tuned.winner]
        with store.lock:
            run = store.find(uid) or create(store, uid, f"{search.arm}/{TUNING}", None, experiment)
            if run.info.lifecycle_stage == "active":
                tags = {"method": TUNING, TRIALS: listed, "chosen": search.trials[tuned.winner].name}
                params = {name: str(value) for name, value in search.points[tuned.winner].items()}
                scores = {"val_accuracy": best.accuracy, "val_nll": best.nll}
                changed += update(store, run, tags, params, {k: v for k, v in scores.items() if v is not None})
    return changed
