"""dvc.yaml must list the source that a stage imports, or an edit would leave stale results in place."""

import subprocess
import sys

import grimp
import pytest

from ensemblab.config.load import read_yaml
from ensemblab.config.methods import METHODS
from studies import REPOSITORY

STAGES = {name: stage.get("do", stage) for name, stage in read_yaml(REPOSITORY / "dvc.yaml")["stages"].items()}
# What cannot change a stage's output, and why.
EXEMPT = {
    "pipeline/ensemblab/__init__.py": "only names the public API",
    "pipeline/ensemblab/moved.py": "only names modules",
    "pipeline/ensemblab/threads.py": "only sets how threads wait",
    "pipeline/ensemblab/errors.py": "only words failures",
    "pipeline/ensemblab/study.py": "only names paths",
    "pipeline/ensemblab/config": "whatever it decides is in the spec, which is a dependency",
    "pipeline/ensemblab/tracking": "only mirrors results",
    "pipeline/ensemblab/methods/__init__.py": "only finds a method's class",
    "stages/train.py": "only starts and stops the job",
}


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph("ensemblab", "stages", exclude_type_checking_imports=True, cache_dir=None)


def source_of(module):
    path = ("pipeline/" if module.startswith("ensemblab") else "") + module.replace(".", "/")
    return f"{path}/__init__.py" if (REPOSITORY / path).is_dir() else f"{path}.py"


@pytest.mark.parametrize("name", STAGES)
def test_a_stage_depends_on_all_the_source_that_it_imports(graph, name):
    entries = [STAGES[name]["cmd"].split()[2]]
    entries += [f"ensemblab.methods.{info.code.partition(':')[0]}" for info in METHODS.values() if info.stage == name]
    imported = {source_of(module) for entry in entries for module in (entry, *graph.find_upstream_modules(entry))}
    covered = (*STAGES[name]["deps"], *EXEMPT)
    assert {path for path in imported if not any(f"{path}/".startswith(f"{known}/") for known in covered)} == set()


@pytest.mark.parametrize("command", [["ensemblab.cli.app", "--help"], ["ensemblab.cli.app", "check"], ["stages.plan"]])
def test_planning_checking_and_help_import_no_torch(copied, command):
    program = (
        "import atexit, runpy, sys; atexit.register(lambda: print('torch' in sys.modules)); sys.argv.pop(0);"
        "runpy.run_module(sys.argv[0], run_name='__main__').get('main', int)()"
    )
    done = subprocess.run([sys.executable, "-c", program, *command], cwd=copied[0].root, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()[-1]) == (0, "False"), done.stderr
    assert len(done.stdout.splitlines()) > 1
