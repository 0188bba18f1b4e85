"""A data stage must list the source that it imports, or an edit would leave stale data in place."""

import subprocess
import sys

import grimp
import pytest

from ensemblab.plan.load import read_yaml
from studies import REPOSITORY

STAGES = read_yaml(REPOSITORY / "dvc.yaml")["stages"]
# What cannot change a stage's output, and why.
EXEMPT = {
    "pipeline/ensemblab/errors.py": "only words failures",
    "pipeline/ensemblab/commands.py": "only tells git of a new file",
    "pipeline/ensemblab/files.py": "only writes files, and takes their SHA-256",
    "pipeline/ensemblab/study.py": "only names paths",
    "pipeline/ensemblab/config": "whatever it decides is in the spec, which is a dependency",
}


def source_of(module):
    path = "pipeline/" + module.replace(".", "/")
    return f"{path}/__init__.py" if (REPOSITORY / path).is_dir() else f"{path}.py"


@pytest.mark.parametrize(("name", "entry"), [("download", "prepare"), ("link", "watch"), ("ingest", "prepare")])
def test_a_data_stage_depends_on_all_the_source_that_it_imports(name, entry):
    graph = grimp.build_graph("ensemblab", exclude_type_checking_imports=True, cache_dir=None)
    imported = set(map(source_of, graph.find_upstream_modules(f"ensemblab.sources.{entry}")))
    covered = (*STAGES[name]["do"]["deps"], *EXEMPT)
    assert len(imported) > 3
    assert {path for path in imported if not any(f"{path}/".startswith(f"{known}/") for known in covered)} == set()


@pytest.mark.parametrize("command", [["ensemblab.cli.app", "--help"], ["stages.train", "compare"]])
def test_help_and_a_phase_with_nothing_to_train_import_no_torch(copied, command):
    program = (
        "import atexit, runpy, sys; atexit.register(lambda: print('torch' in sys.modules)); sys.argv.pop(0);"
        "runpy.run_module(sys.argv[0], run_name='__main__').get('main', int)()"
    )
    done = subprocess.run([sys.executable, "-c", program, *command], cwd=copied[0].root, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()[-1]) == (0, "False"), done.stderr
