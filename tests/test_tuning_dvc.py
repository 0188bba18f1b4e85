"""Tuning through the real `dvc repro` and `ensemblab run`."""

import re

from ensemblab.config.plan import read_plan
from ensemblab.runs.folder import read_run
from studies import edit_params, make_study, run, tiny_params, write_npz


def trained_by(study, *command):
    return set(
        re.findall(r"toy/cnn/(\S+): (?:validation|test) accuracy", run(study, *command, ENSEMBLAB_MIRROR="off").stdout)
    )


def test_tuning_needs_one_edit_and_reuses_its_trials(tmp_path):
    params = tiny_params(write_npz(tmp_path / "toy.npz"), ine={"datasets": [], "models": []})
    params["compare"] = {"datasets": ["toy"], "models": ["cnn"], "students": [{"name": "ine", "alpha": 0.6}]}
    study = make_study(tmp_path / "study", params)

    edit_params(study, tuning={"trials": 1, "ranges": {"plain": {"lr": [1e-6]}, "ine": {"lr": [1e-6]}}})
    tuning = {"plain/trial1", "plain-teacher3.teacher/trial0", "ine/trial1"}
    assert trained_by(study, "dvc", "repro") == {*tuning, "plain/seed1", "plain-teacher3/seed1", "ine/seed1"}
    assert run(study, "ensemblab", "check").stdout.count("Stale: 0 jobs") == 2
    assert 'href="tuning.csv"' in (study.reports / "index.html").read_text()

    # The new trial loses, so the teacher, its student's trial and every job stand.
    edit_params(study, tuning__trials=2, tuning__ranges__ine={"lr": "pinned", "strength": [1.0]})
    before = {job.name: read_run(study.run(job.name)).record.uid for job in read_plan(study).trials}
    run(study, "ensemblab", "run", "--jobs", "2", ENSEMBLAB_MIRROR="off")
    after = {job.name: read_run(study.run(job.name)).record.uid for job in read_plan(study).trials}
    assert {name for name in after if after[name] != before.get(name)} == {"toy/cnn/plain/trial2"}
    assert "Running stage" not in run(study, "dvc", "repro").stdout

    edit_params(study, tuning={"trials": 0})
    assert trained_by(study, "dvc", "repro") == set()
    assert "Not tuned" in (study.reports / "index.html").read_text()
