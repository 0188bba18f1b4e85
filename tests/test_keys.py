"""A run's key changes when its numbers would, and only then. Each edit is made to a copy of the real source."""

import json
import shutil
import subprocess
import sys

import pytest

from ensemblab.config import source
from ensemblab.config.keys import key
from ensemblab.config.numerics import Numerics, register
from ensemblab.config.settings import Network, Recipe
from ensemblab.config.specs import Job, Teacher
from ensemblab.methods import built_in, load
from ensemblab.migrate.defaults import EARLIER
from ensemblab.study import Study
from studies import REPOSITORY, environment

INE, STE = {"ine", "ine_plus", "ine_l2sp"}, {"dense", "dropout", "ste_dropout", "ste_dropconnect"}
TRANSFER = {"l2", "l2_swa", "l2sp", "l2sp_teacher", "ine_l2sp"}
ALL = {"sgd", "sgd_teacher", "swa", "fge"} | INE | STE | TRANSFER


def edited(folder, *edits):
    package = folder / "ensemblab"
    shutil.copytree(source.PACKAGE, package, ignore=shutil.ignore_patterns("__pycache__", "*.npz"))
    for file, old, new in edits:
        text = (package / file).read_text(encoding="utf-8")
        assert old in text
        (package / file).write_text(text.replace(old, new, 1), encoding="utf-8")
    return package


@pytest.mark.parametrize(
    ("file", "old", "new", "retrained"),
    [
        ("training/step.py", "        with torch.no_grad", "        # A comment.\n        with torch.no_grad", set()),
        ("training/loop.py", '"""The one training loop."""', '"""Another docstring."""', set()),
        ("training/loop.py", "no longer finite", "not finite", set()),
        ("schedule/display.py", "BarColumn(20),", "BarColumn(30),", set()),
        ("training/executor.py", "runs eagerly", "is eager", set()),
        ("methods/ine.py", 'label = "INE"', 'label = "In-Network"', set()),
        ("methods/ine.py", "-> tuple[Tensor, Tensor]:", "-> tuple:", set()),
        ("training/method.py", "Space]] = {}", "Space]] = {'a': [1]}", set()),
        ("config/catalog.py", '"SGD teacher"', '"Teacher"', set()),
        ("report/build.py", "FOLDERS =", "EDITED = True\nFOLDERS =", set()),
        ("methods/objectives.py", "strength * distance", "strength * distance / 2", INE),
        ("methods/transfer.py", ".sum() / 2", ".sum()", {"l2sp", "l2sp_teacher", "ine_l2sp"}),
        ("training/method.py", "self.criterion(logits, labels)", "2 * self.criterion(logits, labels)", ALL - INE),
        ("training/optimizer.py", "(cycles % 1) - 1", "(cycles % 1) - 0.9", {"fge"}),
        ("training/optimizer.py", "decay * step", "decay * step / 2", STE),
        ("methods/transfer.py", '"step"', '"cosine"', {"l2", "l2sp", "l2sp_teacher"}),
        ("training/optimizer.py", "done - 0.5", "done - 0.4", ALL),
        ("methods/ste.py", 'noise = "dropconnect"', 'noise = "dropout"', {"ste_dropconnect"}),
        ("models/architectures.py", "nn.MaxPool2d(2), nn.ReLU()", "nn.AvgPool2d(2), nn.ReLU()", STE),
        ("models/architectures.py", "nn.Dropout(0.5)", "nn.Dropout(0.4)", set()),
        ("config/specs.py", "before + self.recipe.epochs + 1", "before + self.recipe.epochs + 2", ALL),
        ("data/transforms.py", "width - 1 - across", "across", ALL),
        ("data/subsets.py", "folds != fold", "folds > fold", ALL),
        ("data/subsets.py", "HELD_OUT = 10", "HELD_OUT = 5", ALL),
        ("training/optimizer.py", "dampening=0.0", "dampening=0.1", ALL),
    ],
)
def test_an_edit_that_nobody_announced_changes_the_keys_of_the_jobs_that_use_it(
    trained, tmp_path, monkeypatch, file, old, new, retrained
):
    study, plan = trained
    monkeypatch.setattr(source, "PACKAGE", edited(tmp_path, (file, old, new)))
    numerics = Numerics(study)
    assert {job.method for job in plan.jobs if numerics.of(job) != job.revisions} == retrained


def test_new_settings_at_their_defaults_change_no_key_and_a_changed_default_changes_those_that_rely_on_it(
    copied, tmp_path
):
    study, plan = copied
    before = {job.name: key(job) for job in plan.jobs}
    package = edited(
        tmp_path,
        ("config/specs.py", '    variant: str = ""\n', '    variant: str = ""\n    note: str | None = None\n'),
        ("config/settings.py", "    flip: bool = True\n", "    flip: bool = True\n    blur: float = 0.0\n"),
        ("methods/ine.py", "        split: bool = True\n", "        split: bool = True\n        extra: int = 3\n"),
        ("methods/ste.py", "        p: Rate = 0.5", "        p: Rate = 0.25"),
    )
    variables = environment(PYTHONPATH=str(package.parent))
    keys = (
        "import json; from ensemblab.config.keys import key; from ensemblab.stages.plan import Study, plan_study;"
        "jobs = plan_study(Study.here()).jobs; assert jobs[0].recipe.blur == 0;"
        "print(json.dumps({job.name: key(job) for job in jobs}))"
    )
    said = subprocess.check_output([sys.executable, "-c", keys], cwd=study.root, env=variables)
    after = json.loads(said.splitlines()[-1])
    changed = {job.method for job in plan.jobs if after[job.name] != before[job.name]}
    assert changed == {"ste_dropout", "ste_dropconnect"}


def test_the_register_lists_the_source_as_it_is_and_every_released_default():
    """If not, and the recorded trajectories still hold, run scripts/list_numerics.py."""
    numerics, specs = Numerics(Study.at(REPOSITORY)), {kind.__name__: kind for kind in (Job, Network, Recipe, Teacher)}
    listed = {part: digest for part, (digest, _) in register()["revisions"].items()}
    assert {part: numerics.digest(part) for part in listed} == listed
    assert {f"{kind.__module__}.{kind.__name__}" for kind in built_in().values()} <= {f"ensemblab.{p}" for p in listed}
    assert len(set(listed.values())) == len(listed)
    for name, defaults in register()["defaults"].items():
        kind = specs.get(name) or load(name, REPOSITORY)
        fields = getattr(kind, "Settings", kind).model_fields
        now = {key: field.get_default(call_default_factory=True) for key, field in fields.items()}
        earlier = {k: v for base in kind.__mro__ for k, v in EARLIER.get(base, {}).items()}
        assert {key: value for key, value in now.items() if not fields[key].is_required()} | earlier == defaults
