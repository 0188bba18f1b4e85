"""The section `compare`, and methods of the user's own."""

import io
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from ensemblab.config.keys import key
from ensemblab.errors import UserError
from ensemblab.export.predictor import write_predictions
from ensemblab.export.write import export_run
from ensemblab.plan.load import parse_params
from ensemblab.plan.planner import make_plan
from ensemblab.report.build import build_report
from ensemblab.runs.folder import read_run
from ensemblab.study import Study
from jobs import train_all
from studies import make_study, tiny_params, write_npz

MINE = """
import torch
from pydantic import Field
from torch import nn

from ensemblab import Method
from .parts import Scaled


class Wrapped(Method):
    label = "50% wrapped_{x}"

    class Settings(Method.Settings):
        factor: float = Field(2.0, gt=0)

    def build(self, network):
        return Scaled(network, self.settings.factor)


class Rebuilt(Method):
    baselines = ("wrapped",)

    def __init__(self, bench):
        super().__init__(bench, nn.Sequential(nn.Flatten(), nn.Linear(432, len(bench.data.info.classes))))


class Distilled(Method):
    starts_from = "sgd"

    def loss(self, images, labels):
        loss, logits = super().loss(images, labels)
        return loss + (logits - self.teacher(images)).square().mean(), logits
"""
PARTS = """
import torch

class Scaled(torch.nn.Module):
    def __init__(self, inner, factor):
        super().__init__()
        self.inner, self.factor, self.shift = inner, factor, torch.nn.Parameter(torch.zeros(3))

    def forward(self, images):
        return self.inner(images) * self.factor + self.shift
"""
ARMS = {
    "slow": {"method": "plain", "lr": 0.001, "flip": False},
    "swa": {"start": 2},
    "wrapped": {"method": "mine:Wrapped", "factor": 0.5},
    "rebuilt": {"method": "mine:Rebuilt", "lr": 0.01},
}
STUDENTS = [
    {"name": "ine", "alpha": 0.6, "heads": 4},
    {"name": "fge", "alpha": 0.6},
    {"name": "ine_plus_plus", "alpha": 0.6},
    {"name": "distilled", "method": "mine:Distilled", "alpha": 0.4},
]


def params(data, arms=ARMS, students=STUDENTS, **changes):
    found = {name: value for name, value in tiny_params(data).items() if name not in ("ine", "ste", "transfer")}
    return found | {"compare": {"datasets": ["toy"], "models": ["cnn"], "arms": arms, "students": students}} | changes


def write_methods(study, source=MINE, parts=PARTS):
    study.methods.mkdir(parents=True, exist_ok=True)
    (study.methods / "mine.py").write_text(source)
    (study.methods / "parts.py").write_text(parts)


@pytest.fixture
def planner(tmp_path):
    """Call it as `params`, for a plan."""
    data, study = write_npz(tmp_path / "toy.npz"), Study.at(tmp_path / "study")

    def plan(*arguments, source=MINE, parts=PARTS, **changes):
        write_methods(study, source, parts)
        return make_plan(parse_params(params(data, *arguments, **changes), study), study)

    return plan


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    study = make_study(folder / "study", params(write_npz(folder / "toy.npz"), seeds=[1, 2]))
    write_methods(study)
    build_report(study, train_all(study))
    return study


def test_every_arm_has_rows_with_its_rate_at_the_same_budget_and_a_verdict_against_plain_training(compared):
    rows = pd.read_csv(compared.reports / "runs.csv").set_index("arm")
    names = ["plain", *ARMS, *(student["name"] for student in STUDENTS)]
    assert list(rows.index.unique()) == [*names, "deep_ensemble"]
    assert rows.loc[["slow", "wrapped"], ["method", "lr"]].drop_duplicates().to_numpy().tolist() == [
        ["plain", 0.001],
        ["mine:Wrapped", 0.05],
    ]
    assert set(rows.epochs[names]) == {5}
    for name in rows.run[names]:
        run = read_run(compared.run(name))
        teacher = run.record.job.teacher
        assert run.outcome.steps + (read_run(compared.run(teacher.run)).outcome.steps if teacher else 0) == 15
    table = (compared.reports / "tables" / "differences.csv").read_text(encoding="utf-8")
    assert table.count(",Plain training,") == len(names)  # all others, and the deep ensemble
    assert "rebuilt,50% wrapped_{x}" in table
    assert r"50\% wrapped\_\{x\}" in (compared.reports / "tables" / "accuracy.tex").read_text(encoding="utf-8")


@pytest.mark.parametrize("arm", ["wrapped", "rebuilt", "ine_plus_plus"])
def test_an_export_needs_no_study_and_predicts_what_its_run_was_scored_on(compared, tmp_path, arm):
    study = Study.at(shutil.copytree(compared.root, tmp_path / "study"))
    export_run(study, f"toy/cnn/{arm}/seed1", tmp_path / "model")
    expected = torch.tensor(read_run(study.run(f"toy/cnn/{arm}/seed1")).array("test_logits")[0]).softmax(-1).max()
    Image.fromarray(np.load(study.data("toy") / "arrays" / "test_images.npy")[0]).save(tmp_path / "image.png")
    shutil.rmtree(study.root)
    write_predictions(tmp_path / "model", [tmp_path / "image.png"], 1, output := io.StringIO())
    assert float(output.getvalue().split(",")[-1]) == pytest.approx(float(expected), abs=1e-4)


def test_students_share_a_teacher_that_has_its_arms_settings(planner):
    jobs = {job.arm: job for job in planner({**ARMS, "plain": {"lr": 0.3}}).jobs}
    assert jobs["ine"].teacher == jobs["fge"].teacher
    assert {name: (job.recipe.epochs, job.recipe.lr) for name, job in jobs.items() if "teacher" in name} == {
        "plain-teacher3": (3, 0.3),
        "swa-teacher3": (3, 0.05),
        "sgd-teacher2": (2, 0.05),
    }
    assert jobs["swa-teacher3"].settings["start"] == 2


@pytest.mark.parametrize(
    ("change", "retrained"),
    [
        ({"source": MINE.replace("(logits - self", "2 * (logits - self")}, {"distilled"}),
        ({"source": MINE.replace("432, len", "432, 0 + len")}, {"rebuilt"}),
        ({"source": MINE.replace("50% wrapped", "Another label") + "# A comment.\n"}, set()),
        ({"source": MINE + "torch.set_default_dtype(torch.float32)\n"}, {"wrapped", "rebuilt", "distilled"}),
        ({"parts": PARTS.replace("+ self.shift", "- self.shift")}, {"wrapped", "rebuilt", "distilled"}),
    ],
)
def test_editing_a_users_method_changes_the_keys_of_its_arms_alone(planner, change, retrained):
    before = {job.name: key(job) for job in planner().jobs}
    assert {job.arm for job in planner(**change).jobs if key(job) != before[job.name]} == retrained


USES_K = "from ensemblab import Method\nclass A(Method):\n    def rate(self, step): return K\n"


def write_files(study, files):
    for name, text in files.items():
        (study / name).parent.mkdir(parents=True, exist_ok=True)
        (study / name).write_text(text)


@pytest.mark.parametrize(
    ("rest", "others"),
    [
        ("from ..rates import K", {"methods/rates.py": "K = 1"}),
        ("K = 3", {"methods/kit/__init__.py": "import os; os.getenv('1')"}),
        ("try: from ..rates import K\nexcept ImportError: from math import pi as K", {"methods/rates.py": "K = 1"}),
        ("def later(): import ensemblab_rates", {"networks/ensemblab_rates.py": "K = 1"}),
        ("class Teacher:\n    heat: int = 1\nK = Teacher.heat", {}),
        ("class Noise:\n    label = 1\nK = Noise.label", {}),
        ("    class Settings(Method.Settings):\n        _heat: int = 1", {}),
    ],
)
def test_whatever_a_users_method_reaches_counts_for_its_key(planner, tmp_path, rest, others):
    files, keys = {"methods/kit/own.py": USES_K + rest, **others}, set()
    for value in ("1", "22"):
        write_files(tmp_path / "study", {name: text.replace("1", value) for name, text in files.items()})
        keys.add(key(planner({"a": {"method": "kit.own:A"}}, []).jobs[-1]))
    assert len(keys) == 2


@pytest.mark.parametrize(
    ("rest", "file", "message"),
    [
        ("def later(): from networks.rates import K", "networks/rates.py", "`networks.rates` is imported from the"),
        ("def later(): import rates", "rates.py", "`rates` is imported from the study's top folder"),
        ("", "networks/mine.py", "methods/ and networks/ both have a module `mine`"),
    ],
)
def test_code_that_a_key_or_an_export_would_miss_is_refused(planner, tmp_path, rest, file, message):
    write_files(tmp_path / "study", {file: "K = 1"})
    with pytest.raises(UserError, match=re.escape(message)):
        planner({"a": {"method": "mine:A"}}, [], source=USES_K + rest)


def test_a_setting_that_a_users_method_inherits_counts_only_off_its_default(planner):
    source = "from ensemblab.methods.ema import *\nclass A(Ema): pass"
    default, other = (
        planner({"a": {"method": "mine:A", "decay": d}}, [], source=source).jobs[-1] for d in (0.999, 0.9)
    )
    assert key(default) == key(default.model_copy(update={"settings": {}})) != key(other)


@pytest.mark.parametrize(
    ("entry", "ranges", "searched"),
    [
        ({"method": "ine"}, {}, {"strength"}),
        ({"method": "ine", "objective": "none"}, {"noise": [0.0, 0.1]}, set()),
        ({"method": "ine", "objective": "kl"}, {"mix": [0.1, 0.9], "reduction": ["sum"]}, {"mix"}),
        ({"method": "ine", "objective": "none"}, {"objective": ["l2"], "noise": [0.1]}, {"objective", "noise"}),
        ({"method": "ine_l2sp", "body_lr": 0.0}, {}, {"strength"}),
        ({"method": "ema"}, {}, {"schedule", "window"}),
        ({"method": "ema", "decay": 0.9, "schedule": "cosine"}, {}, set()),
        ({"method": "ema"}, {"decay": [0.5, 0.7]}, {"schedule", "decay"}),
        ({"method": "batch_ensemble"}, {}, {"deviation"}),
        ({"method": "batch_ensemble", "spread": 0.1}, {}, {"spread"}),
        ({"method": "mimo"}, {}, {"members", "rho"}),
        ({"method": "snapshot"}, {"schedule": ["step"], "warmup": [0.1]}, {"members", "warmup"}),
        ({"method": "fge"}, {"warmup": [0.1]}, {"lr_min_factor"}),
        ({"method": "plain", "optimizer": "adamw", "min_area": 0.5}, {"nesterov": [True], "pad": [2]}, set()),
    ],
)
def test_tuning_searches_only_what_has_an_effect(planner, entry, ranges, searched):
    plan = planner({}, [{"name": "it", "alpha": 0.6} | entry], tuning={"trials": 2, "ranges": {"all": ranges}})
    assert next(search.space for search in plan.searches if search.arm == "toy/cnn/it").keys() == {"lr", *searched}


def test_the_papers_swa_averages_once_an_epoch_and_that_of_compare_more_often(planner):
    grid, arms = {"datasets": ["toy"], "models": ["lenet"]}, {"often": {"method": "swa"}}
    plan = planner(arms, [{"name": "ine_plus"}], ine=grid)
    points = {job.arm or job.method: job.settings["points"] for job in plan.jobs if job.method == "swa"}
    assert points == {"swa": 1, "swa-teacher4": 1, "often": 30}


def test_beside_a_papers_section_an_arm_of_the_same_name_has_its_own_row(planner):
    plan = planner({}, STUDENTS[:1], ine={"datasets": ["toy"], "models": ["cnn"]})
    assert {"ine", "compare-ine", "deep_ensemble", "compare-deep_ensemble"} <= plan.infos.keys()
    with pytest.raises(UserError, match="two arms would both be stored as toy/cnn/swa"):
        planner({"swa": {}}, [], ine={"datasets": ["toy"], "models": ["cnn"]})


def test_a_section_sets_a_rate_for_one_method_and_its_teacher_follows(planner):
    grid = {"datasets": ["toy"], "models": ["lenet"]}
    sections = {
        "ine": {**grid, "alpha": 0.6, "rates": {"sgd": 0.3, "fge": 0.2}},
        "ste": {**grid, "rates": {"dense": 0.4}},
    }
    plan = planner(overrides=[{"model": "lenet", "ste": {"rates": {"dropout": 0.5}}}], **sections)
    rates = {job.method: job.recipe.lr for job in plan.jobs if not job.arm and job.recipe.lr != 0.02}
    assert rates == {
        "sgd": 0.3,
        "sgd_teacher": 0.3,
        "fge": 0.2,
        "ine": 0.05,
        "ine_plus": 0.05,
        "dense": 0.4,
        "dropout": 0.5,
    }
    assert plan.rate_keys["toy/lenet/dropout"] == "overrides.0.ste.rates.dropout"


@pytest.mark.parametrize(
    ("arms", "students", "message"),
    [
        ({"swaa": {}}, [], "compare.arms.swaa: `swaa` is unknown. Did you mean `swa`?"),
        (
            {"a": {"method": "mine:Wrapped", "factr": 1}},
            [],
            "compare.arms.a.factr: unknown key. Did you mean `factor`?",
        ),
        ({"a": {"method": "mine:Wrapped", "factor": -1}}, [], "compare.arms.a.factor: should be greater than 0"),
        ({"plain": {"epoch": 3}}, [], "compare.arms.plain.epoch: unknown key. Did you mean `epochs`?"),
        ({"plain": {"lr": "fast"}}, [], "compare.arms.plain.lr: should be a valid number"),
        ({"a": {"method": "yours:X"}}, [], "there is no yours.py in the study's methods/"),
        ({"a": {"method": "mine:Scaled"}}, [], "has no class Scaled that derives from ensemblab.Method"),
        ({"ine": {}}, [], "ine continues from a teacher, so list it under compare.students"),
        ({"deep_ensemble": {}}, [], "the deep ensemble trains nothing"),
        ({"swa": {"start": 9}}, [], "compare.arms.swa.start: epoch 9 is after the last"),
        ({"dropout": {}}, [], "compare.arms.dropout: cnn (small-cnn) has no hidden dense layer"),
        ({"a b": {"method": "plain"}}, [], "a name becomes part of paths"),
        ({}, [{"name": "ine", "heads": 99}], "compare.students.0.heads: 99 is more than the 16 features"),
        ({}, [{"name": "ine", "teacher": "fge"}], "fge is a student itself"),
        ({}, [{"name": "ine", "teacher": "plan"}], "compare.students.0.teacher: `plan` is unknown"),
        ({}, [{"name": "ine", "teacher": "mine:Wrapped"}], "builds a model of its own"),
        ({}, [{"name": "ine", "epochs": 1}], "need at least 2 epochs"),
        ({}, [{"name": "ine"}, {"name": "ine"}], "the name `ine` is used twice"),
        ({}, [{"method": "ine"}], "compare.students.0.name: missing"),
    ],
)
def test_a_mistake_in_an_arm_is_refused_with_its_key(planner, arms, students, message):
    with pytest.raises(UserError, match=re.escape(message)):
        planner(arms, students)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('teacher = "sgd"', "nothing reads `teacher`. Did you mean `starts_from`?"),
        ('starts_from = "sgd"', "list it under compare.students"),
        ('baselines = ("deep_ensemble",)', "deep_ensemble is one result of all seeds"),
        ('baselines = ("swa",)', "its baseline: `swa` is unknown"),
        ('baselines = "plain"', "`baselines` must be a tuple"),
        ("capturible = True", "Did you mean `capturable`?"),
        ('pass\nclass B(Method): baselines = ("deep_ensemble",)\nclass A(B): pass', "is one result of all seeds"),
        ('search = {"amount": [1, 2]}', "search: `amount` is unknown"),
        ('search = {"lr": (0.1, 0.2)}', "`search` must map settings to lists"),
        ('rate_settings = ("slow",)', "`rate_settings` must be a tuple of its settings"),
        ('auto_schedule = "cosin"', "Did you mean `cosine`?"),
        ('can_teach = "no"', "`can_teach` must be True or False"),
        ('capturable = "yes"', "must be True or False"),
        ("def after_step(self): pass", "Did you mean `end_step`?"),
        ("def loss(self, batch): pass", "`loss` must be a method that takes (self, images, labels)"),
        ("class Setting(Method.Settings): pass", "Did you mean `Settings`?"),
        ("class Settings: pass", "must derive from Method.Settings"),
        ("class Settings(Method.Settings): lr: float = 1.0", "its setting `lr` has the name of a key"),
        ("class Settings(Method.Settings): needed: int", "compare.arms.a.needed: missing"),
        ('recipe_defaults = {"epochs": 13}', "leave the budget"),
        ('recipe_defaults = {"lrr": 1}', "recipe_defaults.lrr: unknown key"),
        ("x = undefined", "NameError in mine.py, line 3"),
        ("def (", "cannot be imported: SyntaxError"),
    ],
)
def test_a_mistake_in_a_declaration_is_refused(planner, body, message):
    with pytest.raises(UserError, match=re.escape(message)):
        planner({"a": {"method": "mine:A"}}, [], source=f"from ensemblab import Method\nclass A(Method):\n    {body}\n")
