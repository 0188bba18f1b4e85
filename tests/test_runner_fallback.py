"""Under a version of DVC that ensemblab was not tested with: the real one, with a later number."""

import sys
from importlib import import_module, metadata

import pytest

from ensemblab.config.specs import Plan
from ensemblab.errors import UserError
from ensemblab.runner.cluster import open_pool
from ensemblab.runner.display import open_display
from ensemblab.runner.driver import Course, Driver, stop_requests
from ensemblab.runner.pipeline import TESTED_DVC
from ensemblab.runner.placement import Resources
from ensemblab.runner.run import run_stages
from ensemblab.sweeps.experiments import open_experiment, take_snapshot
from ensemblab.sweeps.grid import Point
from studies import REPOSITORY, run
from test_runner import DIAMOND, stage, stub_study


def later_dvc(patch):
    """Importing the adapter, or anything of DVC's, fails from here on."""
    real = metadata.version
    patch.setattr(metadata, "version", lambda name: "3.99.0" if name == "dvc" else real(name))
    loaded = [name for name in sys.modules if name.partition(".")[0] in ("dvc", "dvc_data")]
    for name in (*loaded, "dvc", "dvc_data", "ensemblab.runner.dvc_internals"):
        patch.setitem(sys.modules, name, None)


def test_the_pinned_dvc_is_one_that_the_adapter_is_used_with():
    assert f"dvc=={TESTED_DVC[-1]}" in (REPOSITORY / "constraints.txt").read_text().split()


def test_run_says_so_and_still_runs_stages_side_by_side(tmp_path, monkeypatch, capsys):
    def meeting(me, other):
        return stage(me, f"touch {me}; for i in $(seq 600); do test -e {other} && exit; sleep 0.1; done; exit 1", "a")

    stages = {"a": DIAMOND["a"]} | meeting("b", "c") | meeting("c", "b")
    stages |= stage("bad", "echo 'error: no good' >&2; exit 1", "b") | stage("after", "touch after", "bad")
    study = stub_study(tmp_path, stages)
    later_dvc(monkeypatch)
    course = run_stages(study, Resources(jobs=2))
    assert course.states == {**dict.fromkeys("abc", "ran"), "bad": "failed", "after": "blocked"}
    assert course.errors["bad"].startswith("no good (log: ")
    assert capsys.readouterr().err.count("not tested with DVC 3.99.0, so it uses only DVC's public commands") == 1
    assert run_stages(study, Resources(jobs=2)).states == {**course.states, **dict.fromkeys("abc", "fresh")}


def test_a_sweeps_points_share_their_work_and_become_experiments(tmp_path, monkeypatch):
    stages = stage("a", 'cp input a; echo ran >> "$DVC_ROOT/count"') | {"c": DIAMOND["c"]}
    study = stub_study(tmp_path, stages)
    run(study, "dvc", "add", "input")
    later_dvc(monkeypatch)
    snapshot = take_snapshot(study, tmp_path)
    plan = Plan(title="", seeds=[1], trial=None, methods=[], labels={}, datasets=[], jobs=[], skipped=[])
    one, two = (open_experiment(snapshot, Point({"x": x}, f"x: {x}\n", plan), tmp_path) for x in "23")
    with one as first, two as second, stop_requests() as stop, open_display(study) as display:
        with open_pool(study, Resources(jobs=2), print) as pool:
            Driver(pool, display, stop).run(iter([Course(first.pipeline), Course(second.pipeline)]), lambda _: None)
        second.save("message")
    assert (study.root / "count").read_text() == "ran\n"
    run(study, "dvc", "exp", "apply", second.name)
    assert (study.params.read_text(), (study.root / "c").read_text()) == ("x: 3\n", "4\n")
    (study.root / "input").write_text("two\n")
    with pytest.raises(UserError, match="input has changed since `dvc add`"):
        take_snapshot(study, tmp_path)


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("pipeline", ["Pipeline", "Work", "open_pipeline"]),
        ("repository", ["Sharing", "inside", "open_repository", "stages_in_order"]),
        ("display", ["Display"]),
        ("driver", ["Step"]),
        ("ranking", ["Row"]),
    ],
)
def test_earlier_names_still_import(module, names):
    assert all(callable(getattr(import_module(f"ensemblab.execution.{module}"), name)) for name in names)
