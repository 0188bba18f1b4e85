import copy
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ensemblab.config.specs import Plan
from ensemblab.errors import UserError
from ensemblab.plan.load import load_params, parse_params, read_yaml
from ensemblab.plan.planner import make_plan
from ensemblab.studies.scaffold import presets
from ensemblab.study import Study
from studies import REPOSITORY

STUDY = Study.at(REPOSITORY)
SHIPPED = {name: read_yaml(path) for name, path in presets().items()}
DEFAULT = read_yaml(REPOSITORY / "params.yaml")


def with_keys(changes, base=DEFAULT):
    params = copy.deepcopy(base)
    for key, value in changes.items():
        *parents, last = key.split(".")
        holder = params
        for parent in parents:
            holder = holder[parent]
        holder[last] = value
    return params


def plan_with(changes, base=DEFAULT, study=STUDY):
    return make_plan(parse_params(with_keys(changes, base), study), study)


def jobs(plan):
    return {job.name: job for job in plan.jobs}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ine.haeds": 4}, "ine.haeds: unknown key. Did you mean `heads`?"),
        ({"models.cnn.epoch": 4}, "models.cnn.epoch: unknown key. Did you mean `epochs`?"),
        ({"overrides": [{"ine": {"nois": 1}}]}, "overrides.0.ine.nois: unknown key. Did you mean `noise`?"),
        ({"trial": {"image": 5}}, "trial.image: unknown key. Did you mean `images`?"),
        ({"ine.heads": "two"}, "ine.heads: should be a valid integer"),
        ({"ine.heads": True}, "ine.heads: should be a valid integer"),
        ({"ine.heads": 65}, "ine.heads: 65 is more than the 64 features"),
        ({"ine.variants": {"many": {"heads": 65}}}, "ine.variants.many.heads: 65 is more"),
        ({"ine.alpha": 1}, "ine.alpha: should be less than 1"),
        ({"ine.variants": {"early": {"alpha": 0.5}}}, "ine.variants.early.alpha: unknown key"),
        ({"models.cnn.lr": float("nan")}, "models.cnn.lr: should be a finite number"),
        ({"models.cnn.epochs": 10, "swa.start": 9}, "swa.start: epoch 9 is too late"),
        ({"swa.start": 0.5}, "swa.start: should be"),
        ({"models.cnn.epochs": 1}, "models.cnn.epochs: a teacher and its student"),
        ({"fge.cycle": 80}, "fge.cycle: cnn on fashion"),
        ({"seeds": [1, 2, 1]}, "seeds: 1 is listed twice"),
        ({"seeds": list(range(1000))}, "the limit is 5,000"),
        ({"models.a;rm -rf": {"arch": "mlp"}}, "models.a;rm -rf: a name becomes part of paths"),
        ({"models.CNN": {"arch": "mlp"}}, "models: the name `cnn` is used twice"),
        ({"ine.models": ["cn"]}, "ine.models: `cn` is unknown. Did you mean `cnn`?"),
        ({"ste.models": ["cnn"]}, "ste: cnn (small-cnn) has no hidden dense layer"),
        ({"datasets.fashion.validation": 0}, "ste.restore_best: needs validation images"),
        ({"models.cnn.arch": "wrn28x10", "models.cnn.args": {"depth": 20}}, "args.depth: should be 6n + 4"),
        ({"models.cnn.weights": "model.pth"}, "pickles"),
        ({"models.cnn.arch": "mine:net"}, "there is no mine.py"),
        ({"own_datasets": {"x": {"path": "nowhere"}}}, "own_datasets.x.path: nowhere does not exist"),
        ({"ste.rates": {"droput": 0.1}}, "ste.rates: `droput` is unknown. Did you mean `dropout`?"),
        ({"models.cnn.crop": 224}, "models.cnn.crop: 224 is larger than the 28 pixels"),
        ({"models.cnn.arch": "timm/resnet18", "models.cnn.args": {"checkpoint_path": "w.pth"}}, "args.checkpoint_path"),
        ({"models.start": {"arch": "mlp", "epoch": 1}}, "models.start.epoch: unknown key"),
        ({"swa.keep_at": [1.5], "seeds": [1, 1]}, "seeds: 1 is listed twice"),
        ({"ine.haeds": 1, "swa.start": 99}, "swa.start: epoch 99 is too late"),
        ({"folds": 3, "datasets.fashion.train_images": 500}, "datasets.fashion.train_images: `folds` trains on"),
        ({"skip": ["teacher"]}, "skip: `teacher` is unknown"),
    ],
)
def test_a_mistake_is_refused_with_its_key(changes, message):
    with pytest.raises(UserError, match=re.escape(message)):
        plan_with(changes)


def test_all_mistakes_are_listed_at_once():
    with pytest.raises(UserError) as refusal:
        plan_with({"ine.haeds": 1, "ste.p": 2, "seeds": [1, 1], "ine.heads": 100})
    keys = [line.split(":")[0].strip() for line in str(refusal.value).splitlines()[1:]]
    assert sorted(keys) == ["ine.haeds", "ine.heads", "seeds", "ste.p"]


def test_a_file_from_notepad_with_exponents_gives_the_same_parameters(tmp_path):
    text = (REPOSITORY / "params.yaml").read_text(encoding="utf-8")
    (tmp_path / "params.yaml").write_text(
        text.replace("lr: 0.01\n", "lr: 1e-2\n"), encoding="utf-8-sig", newline="\r\n"
    )
    assert load_params(Study.at(tmp_path)) == load_params(STUDY)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a: &x [1]\nb: *x", "line 2: write \\*x out"),
        (b"seeds: [1]\nseeds: [2]", "duplicate key"),
        (b"a:\n\tb: 1", "not valid YAML"),
        (b"", "must be a mapping"),
        (b"a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("seeds: [1]".encode("utf-16"), "not UTF-8"),
        (b"#" * 300_000, "larger than the limit"),
    ],
    ids=range(7),
)
def test_an_unreadable_file_is_refused_with_the_cause(tmp_path, content, message):
    (tmp_path / "params.yaml").write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_params(Study.at(tmp_path))


def paths(tree, prefix=()):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield (*prefix, key)
        if isinstance(value, (dict, list)):
            yield from paths(value, (*prefix, key))


WORDS = st.sampled_from(
    [
        "cnn",
        "fashion",
        "auto",
        "sgd",
        "swa",
        "mlp",
        "vgg16",
        "timm/x",
        "a:b",
        "args",
        "start",
        "width",
        "depth",
        "path",
        "heads",
        "../x",
        "\x00",
    ]
)
SCALARS = (
    st.none() | st.booleans() | st.integers(-2, 300) | st.integers() | st.floats() | st.floats(0, 1) | WORDS | st.text()
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(SCALARS, inner, max_size=3), max_leaves=5
)


@settings(derandomize=True, deadline=None, database=None, max_examples=1000)
@given(st.data())
def test_any_edit_gives_a_valid_plan_or_a_named_error(data):
    params = copy.deepcopy(data.draw(st.sampled_from(list(SHIPPED.values())))) | {"seeds": [1]}
    for _ in range(data.draw(st.integers(1, 3))):
        *parents, last = data.draw(st.sampled_from(list(paths(params))))
        holder = params
        for parent in parents:
            holder = holder[parent]
        key = data.draw(st.just(last) | WORDS) if isinstance(holder, dict) else last
        holder[key] = data.draw(VALUES)
    try:
        plan = make_plan(parse_params(params, STUDY), STUDY)
    except UserError as refusal:
        assert re.match(r"(?s)params.yaml has \d+ problems?:\n  .*: .", str(refusal))  # noqa: PT017
    else:
        assert Plan.model_validate_json(plan.model_dump_json()) == plan
        assert len({job.name for job in plan.jobs}) == len(plan.jobs) > 0


@pytest.mark.parametrize(
    ("changes", "retrained"),
    [
        ({"ine.heads": 4}, {"ine", "ine_plus"}),
        ({"ine.alpha": 0.8}, {"sgd_teacher", "ine", "ine_plus", "fge"}),
        ({"ste.members": 4}, {"ste_dropout", "ste_dropconnect"}),
        ({"swa.lr": 0.03}, {"swa"}),
        ({"title": "Another", "models.cnn.label": "Mine", "skip": ["fge"]}, set()),
    ],
)
def test_an_edit_changes_the_specs_of_the_jobs_that_it_affects_alone(changes, retrained):
    before = jobs(plan_with({}))
    assert {job.method for job in plan_with(changes).jobs if job != before[job.name]} == retrained


def test_a_variant_wins_over_an_override_which_wins_over_its_section():
    overrides = [{"model": "cnn", "ine": {"heads": 4, "lr": 0.3}}, {"model": "lenet", "ine": {"heads": 5}}]
    planned = jobs(plan_with({"overrides": overrides, "ine.noise": 0.5, "ine.variants": {"m1": {"heads": 1}}}))
    for arm, heads in (("ine-plain", 4), ("ine-m1", 1)):
        job = planned[f"fashion/cnn/{arm}/seed1"]
        assert (job.settings["heads"], job.recipe.lr, job.settings["noise"]) == (heads, 0.3, 0.5)


def test_skipping_drops_what_builds_on_a_method_and_the_teachers_that_nothing_needs():
    plan = plan_with({"skip": ["ine", "fge", "swa"], "ste.models": []})
    assert plan.methods == ["sgd", "deep_ensemble"]


def test_editing_a_users_network_changes_only_the_specs_that_use_it(tmp_path):
    (tmp_path / "networks").mkdir()
    plans = []
    for source in ("one", "two"):
        (tmp_path / "networks" / "mine.py").write_text(source)
        plans.append(jobs(plan_with({"models.lenet.arch": "mine:net"}, study=Study.at(tmp_path))))
    assert {job.model for name, job in plans[0].items() if job != plans[1][name]} == {"lenet"}


@pytest.mark.parametrize(
    ("model", "budget", "switch", "swa", "lr", "noise", "cycle"),
    [
        ("vgg16", 300, 240, (161, 0.01), 0.005, 0.01, 2),
        ("preresnet164", 225, 200, (126, 0.05), 0.01, 0.001, 4),
        ("wrn28x10", 300, 240, (161, 0.05), 0.01, 0.001, 4),
    ],
)
def test_the_cifar_preset_has_the_released_recipe(model, budget, switch, swa, lr, noise, cycle):
    planned = jobs(plan_with({}, SHIPPED["ine-cifar"]))
    plus, average, fge = (planned[f"cifar100/{model}/{arm}/seed5"] for arm in ("ine_plus-plain", "swa", "fge"))
    assert plus.epochs == range(switch + 1, budget + 1)
    assert (plus.recipe.lr, plus.settings["noise"], plus.settings["objective"]) == (lr, noise, "kl")
    assert (average.settings["start"], average.settings["swa_lr"], fge.settings["cycle"]) == (*swa, cycle)


@pytest.mark.parametrize("preset", [name for name in SHIPPED if name != "default"])
def test_a_preset_states_its_true_size_and_shrinks_with_one_setting(preset):
    plan, opening = plan_with({}, SHIPPED[preset]), presets()[preset].read_text(encoding="utf-8").partition("\n\n")[0]
    assert f"Costs: {len(plan.jobs)} jobs" in opening
    assert " epochs" not in opening or f"{sum(job.recipe.epochs for job in plan.jobs):,} epochs" in opening
    trial = plan_with({"trial": True}, SHIPPED[preset])
    assert [(job.method, job.variant, job.seed) for job in trial.jobs] == [
        (j.method, j.variant, j.seed) for j in plan.jobs
    ]
    assert max(job.epochs[-1] for job in trial.jobs) == 5
    assert {data.limit for data in trial.datasets} == {256}


@pytest.mark.parametrize(
    ("override", "label"), [({}, "Small CNN"), ({"arch": "vgg16"}, "cnn"), ({"args": {"width": 4}}, "cnn")]
)
def test_a_table_names_a_stock_network_only_if_that_is_what_trains(override, label):
    assert plan_with({"overrides": [{"model": "cnn", **override}]}).labels["model/cnn"] == label
