"""Published weights are pinned, checked and named with their licence. The Hub is its own cache here, offline."""

import hashlib
import json

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import constants
from PIL import Image
from safetensors.torch import load_file, save_file

from ensemblab.config.keys import key
from ensemblab.data.preprocessing import Preprocessing
from ensemblab.data.store import read_data
from ensemblab.data.transforms import Transform, resized_crop
from ensemblab.errors import UserError
from ensemblab.export.predictor import load_export
from ensemblab.export.write import export_run
from ensemblab.migrate.defaults import migrated_params
from ensemblab.models import weights
from ensemblab.runs.folder import read_run
from ensemblab.stages.plan import plan_study
from jobs import prepared, train, trainer_of
from studies import NO_GRID, edit_params, make_study, tiny_params, write_npz

SMALL = {"channels": [8, 8, 8, 8], "stem_width": 8}
STOCK, FIRST, SECOND = "timm/test_resnet.r160_in1k", "a" * 40, "b" * 40


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts new weights at a commit of a repository, makes that its main branch, and returns their file."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    weights._hub_config.cache_clear()

    def publish(repository, commit, **cfg):
        home = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
        for folder in (home / "refs", snapshot := home / "snapshots" / commit):
            folder.mkdir(parents=True, exist_ok=True)
        (home / "refs" / "main").write_text(commit)
        model = timm.create_model("test_resnet", **SMALL)
        config = {"architecture": "test_resnet", "model_args": SMALL, "pretrained_cfg": model.pretrained_cfg | cfg}
        (snapshot / "config.json").write_text(json.dumps(config))
        (snapshot / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
        save_file(model.state_dict(), snapshot / "model.safetensors")
        return snapshot / "model.safetensors"

    return publish


def study_of(folder, **model):
    params = tiny_params(write_npz(folder / "toy.npz", size=20), ine=NO_GRID, precision="float32")
    params["models"] = {"net": {"weights": "pretrained", "epochs": 1, "lr": 1e-3, "batch_size": 36} | model}
    return make_study(folder / "study", params | {"compare": {"datasets": ["toy"], "models": ["net"]}})


def starts_from(study, file):
    network = trainer_of(study, prepared(study).jobs[0], study.root).method.model
    return torch.equal(network.conv1[0].weight, load_file(file)["conv1.0.weight"])


def test_a_study_keeps_the_weights_that_it_first_planned_and_other_weights_have_another_key(tmp_path, publish, capsys):
    study, first = study_of(tmp_path, arch=STOCK, args=SMALL), publish(STOCK, FIRST)
    job = plan_study(study).jobs[0]
    assert job.network_hash == hashlib.sha256(first.read_bytes()).hexdigest()
    assert f"{STOCK} is apache-2.0" in capsys.readouterr().out
    second = publish(STOCK, SECOND)
    assert key(plan_study(study).jobs[0]) == key(job)
    assert starts_from(study, first)

    first.write_bytes(second.read_bytes())
    with pytest.raises(UserError, match=r"is not the file that networks/pretrained\.json records"):
        starts_from(study, first)
    (study.networks / "pretrained.json").unlink()
    assert key(plan_study(study).jobs[0]) != key(job)
    assert starts_from(study, second)


@pytest.mark.parametrize("arch", [STOCK, f"hf-hub:{STOCK}"])
def test_a_revision_names_earlier_weights(tmp_path, publish, arch):
    first, _ = publish(STOCK, FIRST), publish(STOCK, SECOND)
    plan_study(study := study_of(tmp_path, arch=f"{arch}@{FIRST}", args=SMALL))
    assert starts_from(study, first)


def test_a_hub_model_gets_its_own_inputs_and_its_export_names_its_licence_and_needs_no_hub(tmp_path, publish):
    publish("lab/cells", FIRST, mean=[0.1, 0.2, 0.3], crop_pct=0.5, interpolation="bicubic")
    plan_study(study := study_of(tmp_path, arch="hf-hub:lab/cells", crop=16))
    train(study, plan := prepared(study), plan.jobs[0])
    (tmp_path / "hub").rename(tmp_path / "gone")
    weights._hub_config.cache_clear()
    export_run(study, plan.jobs[0].name, tmp_path / "model")
    stated = json.loads((tmp_path / "model" / "model.json").read_bytes())
    assert stated["licence"] == "cc-by-nc-4.0, which forbids commercial use"
    assert [stated["preprocessing"][name] for name in ("mean", "resize", "crop", "resize_filter")] == [
        [0.1, 0.2, 0.3],
        32,
        16,
        "bicubic",
    ]
    logits = load_export(tmp_path / "model")(torch.tensor(read_data(study.data("toy")).test.images))
    np.testing.assert_allclose(logits, read_run(study.run(plan.jobs[0].name)).array("test_logits"), atol=1e-4)


@pytest.mark.parametrize("arch", [STOCK, "hf-hub:lab/absent"])
def test_weights_that_cannot_be_had_stop_the_plan(tmp_path, publish, arch):
    with pytest.raises(UserError, match=r"cannot be fetched.*put its model\.safetensors into"):
        plan_study(study_of(tmp_path, arch=arch))


def test_bicubic_resizing_is_pillows():
    image = np.random.default_rng(0).integers(256, size=(20, 20), dtype=np.uint8)
    stored, picture = torch.tensor(image)[None, :, :, None], Image.fromarray(image.astype(np.float32))
    for side in (9, 31):
        stated = Preprocessing(shape=(20, 20, 1), resize=side, mean=[0], std=[1], interpolation="bicubic")
        box = resized_crop(stored, torch.tensor([[2], [3], [15], [12]]), (side, side), "bicubic")
        for found, whole in ((Transform(stated).cut(stored, None), picture), (box, picture.crop((3, 2, 15, 17)))):
            expected = np.array(whole.resize((side, side), Image.Resampling.BICUBIC)).clip(0, 255)
            np.testing.assert_allclose(found[0, :, :, 0], expected, atol=0.01)


def upgraded(study):
    study.pin.write_text(json.dumps(json.loads(pin := study.pin.read_text()) | {"version": "0.2.0"}))
    study.params.write_text(migrated_params(study)[0])
    study.pin.write_text(pin)


def test_an_upgraded_study_keeps_its_keys_and_inputs_and_is_pinned_once_it_can_be(tmp_path, publish):
    upgraded(study := study_of(tmp_path, arch=STOCK, args=SMALL, crop=16))
    before = json.loads(key(plan_study(study).jobs[0]))
    assert before["network"] == {"arch": STOCK, "args": SMALL, "weights": "pretrained", "crop": 16}
    publish(STOCK, FIRST)
    assert json.loads(key(plan_study(study).jobs[0])) == before
    assert FIRST in (study.networks / "pretrained.json").read_text()
    inputs = trainer_of(study, prepared(study).jobs[0], tmp_path).method.bench.preprocessing
    assert (inputs.resize, inputs.interpolation) == (None, "bilinear")


def test_a_file_needs_its_tag_where_tags_differ_in_normalisation(tmp_path):
    arch, args = "timm/vit_base_patch16_224", {"depth": 1, "embed_dim": 12, "patch_size": 10}
    study = study_of(tmp_path, arch=arch, args=args, weights="w.safetensors")
    save_file(timm.create_model(arch[5:], img_size=20, **args).state_dict(), study.networks / "w.safetensors")
    with pytest.raises(UserError, match=r"models\.net\.tag: .*differ in normalisation.* dino"):
        prepared(study)
    upgraded(study)
    assert prepared(study).jobs[0].network.arch == arch  # as in its stored runs' keys
    for change, red in (({}, 0.5), ({"models__net__tag": "dino"}, 0.485)):
        edit_params(study, **change)
        assert trainer_of(study, prepared(study).jobs[0], tmp_path).method.bench.preprocessing.mean[0] == red
