"""The manual says what the code does."""

import itertools
import json
import re
import shlex
import subprocess
import sys
import textwrap
from typing import get_args, get_origin

import pytest
import torch
from PIL import Image
from pydantic import BaseModel
from ruamel.yaml import YAML
from typer.main import get_command
from typer.testing import CliRunner

from ensemblab.cli.app import app
from ensemblab.export.write import export_run
from ensemblab.plan.load import load_params, parse_params, read_yaml
from ensemblab.plan.params import Params
from ensemblab.plan.planner import make_plan
from ensemblab.report.build import build_report
from ensemblab.study import Study
from jobs import job_of, prepared, train, tune_and_train
from studies import REPOSITORY, edit_params, make_study
from test_splits import picture

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]
IN_PROSE = ("variants", "overrides", "arms", "students")  # their entries repeat other tables' keys


def page(name):
    return (REPOSITORY / "docs" / name).read_text(encoding="utf-8")


def examples(name, language="python"):
    return [textwrap.dedent(block) for block in re.findall(rf"(?s)```{language}\n(.*?)```", page(name))]


def commands(name):
    """The arguments of each `ensemblab` command in a page's shell blocks."""
    lines = (part for block in examples(name, "sh") for line in block.splitlines() for part in line.split("&&"))
    return [words[1:] for line in lines if (words := shlex.split(line, comments=True))[:1] == ["ensemblab"]]


def invoke(arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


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
    program, made = "\n".join(examples("python.md")[1:]), {}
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


def test_the_tutorials_method_is_tuned_and_trained_as_printed(tmp_path):
    study = make_study(tmp_path / "study", YAML(typ="safe").load(examples("tutorials/method.md", "yaml")[0]))
    (study.methods / "penalty.py").write_text(examples("tutorials/method.md")[0])
    edit_params(study, seeds=[1], second_look=False, trial={"epochs": 2, "images": 40}, skip=["dropout"])
    assert {"fashion/mlp/penalty/trial6", "fashion/mlp/penalty/seed1"} <= set(tune_and_train(study)[1])


def test_the_export_example_runs(trained, tmp_path):
    export_run(trained[0], "toy/cnn/sgd/seed1", tmp_path / "model")
    Image.new("RGB", (30, 20), "teal").save(tmp_path / "photo.jpg")
    program = examples("export.md")[0] + "assert probabilities.shape == (1, 3)"
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=False).returncode == 0


@pytest.mark.parametrize("arguments", [each for path in PAGES for each in commands(path)], ids=" ".join)
def test_a_printed_command_parses_and_a_printed_preset_makes_a_valid_study(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name, *rest = arguments
    given = get_command(app).commands[name].make_context(name, rest).params
    if given.get("preset"):
        invoke(arguments)
        params = load_params(Study.at(tmp_path / given["folder"]))
        assert given["trials"] in (None, params.tuning.trials)


@pytest.mark.parametrize(
    "name", ["parameters.md", "data.md", "tuning.md", "evaluation.md", "decisions.md", "methods.md"]
)
def test_the_yaml_examples_plan_in_the_default_study(name, tmp_path):
    assert examples(name, "yaml")
    for example in examples(name, "yaml"):
        changes = YAML(typ="safe").load(example.replace("/data/", f"{tmp_path}/"))
        for data in changes.get("own_datasets", {}).values():
            (tmp_path / data["path"]).mkdir()
        study = Study.at(tmp_path)
        assert make_plan(parse_params(read_yaml(REPOSITORY / "params.yaml") | changes, study), study).jobs


def test_the_readmes_commands_lead_from_photos_to_a_prediction(tmp_path, monkeypatch):
    """With the least of hours, and with the stages' work done here in place of `dvc repro`."""
    init, export, predict = commands(PAGES[0])[:3]
    for colour, shade in itertools.product(("teal", "gold"), range(20)):
        (folder := tmp_path / "path/to/photos" / colour).mkdir(parents=True, exist_ok=True)
        image = Image.blend(Image.new("RGB", (16, 16), colour), picture(shade, 16), 0.3)
        image.save(folder / f"{shade}.png")
    monkeypatch.chdir(tmp_path)
    invoke([*init, "--hours", "0.0001"])
    monkeypatch.chdir("my-study")
    study = Study.here()
    build_report(study, tune_and_train(study)[0])
    assert shlex.join(["ensemblab", *export]) in (study.reports / "index.html").read_text(encoding="utf-8")
    exec(examples("python.md")[0].replace("my-study", "."), {})
    invoke(export)
    image.save("photo.jpg")
    assert re.fullmatch(r"path,label,probability\s+photo\.jpg,(teal|gold),[\d.]+\s+", invoke(predict))
