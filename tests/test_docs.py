"""The manual says what the code does."""

import itertools
import json
import re
import subprocess
import sys
import textwrap
from typing import get_args, get_origin

import pytest
import torch
from PIL import Image
from pydantic import BaseModel

from ensemblab.inference.export import export_run
from ensemblab.plan.params import Params
from jobs import job_of, prepared, train
from studies import REPOSITORY, edit_params

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
IN_PROSE = ("variants", "overrides", "arms", "students")  # their entries repeat other tables' keys


def page(name):
    return (REPOSITORY / "docs" / name).read_text(encoding="utf-8")


def examples(name):
    return [textwrap.dedent(block) for block in re.findall(r"(?s)```python\n(.*?)```", page(name))]


def schema(model, prefix=""):
    for name, field in model.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        inner = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)
        if inner is None or name in (*IN_PROSE, "trial"):
            default = "" if field.is_required() else field.get_default(call_default_factory=True)
            yield prefix + name, default if isinstance(default, str) else json.dumps(default)
        if inner and name not in IN_PROSE:
            yield from schema(inner, f"{prefix}{name}." + "NAME." * (get_origin(field.annotation) is dict))


def test_the_reference_has_every_parameter_with_its_default_and_no_other():
    documented = {}
    for key, default in re.findall(r"(?m)^\| `([a-z{][^`]*)` \|([^|]*)\|", page("parameters.md")):
        for parts in itertools.product(*(part.strip("{}").split(",") for part in key.split("."))):
            documented[".".join(parts)] = default.strip(" `")
    assert documented == dict(schema(Params))


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_to_files_and_headings_that_exist(path):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", path.read_text(encoding="utf-8")):
        file = path.parent / target if target else path
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_python_examples_run_and_their_recipes_match_plain_training():
    program, made = "\n".join(examples("python.md")), {}
    assert program.count("assert ") == 5
    torch.manual_seed(0)
    exec(program, made)
    images, labels = made["images"][made["held"]], made["labels"][made["held"]]
    names = ("model", "from_scratch", "fine_tuned", "deployed")
    plain, *others = (float((made[name](images).argmax(1) == labels).float().mean()) for name in names)
    assert plain > 0.83
    assert min(others) > plain - 0.01


def test_the_example_network_trains_with_ine_and_ste(copied):
    study, _ = copied
    (study.networks / "documented.py").write_text(examples("python.md")[-1])
    model = {"arch": "documented:perceptron", "args": {"hidden": 8}, "epochs": 2, "lr": 0.01}
    edit_params(study, models__cnn=model, models__lenet=model)
    plan = prepared(study)
    for method in ("sgd_teacher", "ine", "ste_dropout"):
        assert train(study, plan, job_of(plan, method)).outcome.parameters_inference == 433 * 8 + 9 * 3


def test_the_export_example_runs(trained, tmp_path):
    export_run(trained[0], "toy/cnn/sgd/seed1", tmp_path / "model")
    Image.new("RGB", (30, 20), "teal").save(tmp_path / "photo.jpg")
    program = examples("export.md")[0] + "assert probabilities.shape == (1, 3)"
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=False).returncode == 0
