"""timm's networks and users' own either work, or are refused before anything trains."""

import copy
import sys
from functools import partial

import pytest
import timm
import torch
from safetensors.torch import save_file
from timm.layers import resample_abs_pos_embed
from torch import nn

from ensemblab import SplitHeads, STELinear, build_model, fold, split_classifier, use_ste
from ensemblab.config.settings import Network
from ensemblab.errors import UserError
from ensemblab.models.build import build_network
from ensemblab.models.dry_run import dry_run_network, try_model
from ensemblab.models.surgery import classifier_names, hidden_layers, replace_dropout
from scripts.try_timm import try_uses

HAS_TINYNEXT = pytest.mark.skipif(not timm.is_model("tinynext_t"), reason="new in timm 1.0.32")
DEIT = "deit_tiny_distilled_patch16_224"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("name", "refused"),
    [("mobilenetv3_small_050", ["ste"]), ("dla46x_c", ["ste"]), ("test_vit", []), ("swiftformer_xs", [])],
)
def test_each_use_of_a_timm_model_works_or_is_refused(name, refused):
    outcomes = {use: outcome for use, outcome in try_uses(name).items() if outcome != "works"}
    assert list(outcomes) == refused, outcomes
    assert all(outcome.startswith("refused") for outcome in outcomes.values())


@pytest.mark.parametrize(
    ("name", "classifiers"),
    [
        ("mobilenetv4_conv_small_035", ["classifier"]),
        pytest.param("tinynext_t", ["head"], marks=HAS_TINYNEXT),
        ("levit_128s", ["head.linear", "head_dist.linear"]),
        ("crossvit_tiny_240", ["head.0", "head.1"]),
    ],
)
def test_the_classifier_is_the_one_that_timm_names(name, classifiers):
    assert (
        classifier_names(build_model(f"timm/{name}", size=timm.get_pretrained_cfg(name).input_size[1:])) == classifiers
    )


def test_both_heads_of_a_distilled_network_are_split_and_neither_becomes_an_ste_layer():
    teacher, x = build_model(f"timm/{DEIT}", depth=1).eval(), torch.randn(3, 3, 32, 32)
    student = split_classifier(teacher, head_init="teacher").eval()
    assert (type(student.head), type(student.head_dist)) == (SplitHeads, SplitHeads)
    torch.testing.assert_close(student(x).mean(0), teacher(x))
    assert all(name.startswith("blocks.") for name in hidden_layers(teacher))


@HAS_TINYNEXT
def test_dropout_precedes_an_output_layer_of_timms_own_kind():
    model, seen = build_model("timm/tinynext_t").train(), []
    replace_dropout(model, 0.5)
    model.head.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0]))
    model(torch.randn(16, 3, 32, 32))
    assert float((seen[0] == 0).float().mean()) == pytest.approx(0.5, abs=0.06)


class Encoder(nn.Module):
    def __init__(self, masked):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 16, dropout=0, batch_first=True), 2)
        self.head, self.masked = nn.Linear(32, 10), masked

    def forward(self, x):
        mask = (torch.arange(32) > 20).expand(len(x), -1) if self.masked else None
        return self.head(self.encoder(x[:, 0], src_key_padding_mask=mask)[:, 0])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    "build",
    [
        partial(build_model, "timm/beit_base_patch16_224", depth=1, embed_dim=24, head_init_scale=1.0),
        partial(build_model, "timm/eva02_tiny_patch14_224", depth=1, patch_size=16, head_init_scale=1.0),
        partial(Encoder, masked=False),
        partial(Encoder, masked=True),
    ],
    ids=["beit", "eva02", "encoder", "masked encoder"],
)
@torch.no_grad()
def test_ste_layers_run_where_the_owner_would_read_their_weights(build):
    model, x, called = build().eval(), torch.randn(3, 3, 32, 32), set()
    network = use_ste(model, members=3, member_init="copy")
    torch.testing.assert_close(network(x), model(x))
    torch.testing.assert_close(fold(network)(x), model(x))
    layers = {module for module in network.modules() if isinstance(module, STELinear)}
    for layer in layers:
        layer.register_forward_hook(lambda module, *_: called.add(module))
    assert not torch.allclose(network.train()(x), model(x))
    assert called == layers


def test_a_file_fills_a_two_headed_vit_at_another_size(tmp_path):
    stored = timm.create_model(DEIT, depth=1).state_dict()
    save_file(stored, tmp_path / "w.safetensors")
    model = build_network(
        Network(arch=f"timm/{DEIT}", args={"depth": 1}, weights="w.safetensors"), 5, 3, (64, 32), tmp_path
    )
    assert torch.equal(model.blocks[0].attn.qkv.weight, stored["blocks.0.attn.qkv.weight"])
    torch.testing.assert_close(
        model.pos_embed, resample_abs_pos_embed(stored["pos_embed"], [4, 2], num_prefix_tokens=2)
    )
    assert model(torch.zeros(2, 3, 64, 32)).shape == (2, 5)


def test_a_model_that_takes_any_size_keeps_its_stock_shapes_and_draws():
    built = build_model(f"timm/{DEIT}", size=32, depth=1, dynamic_img_size=True)
    torch.manual_seed(0)
    stock = timm.create_model(DEIT, num_classes=10, depth=1, dynamic_img_size=True)
    torch.testing.assert_close(built.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.fixture
def no_downloads(monkeypatch):
    for name in ("load_state_dict_from_hf", "download_cached_file"):
        monkeypatch.setattr(timm.models._builder, name, lambda *_, **__: pytest.fail("a download"))


def test_a_trial_downloads_nothing_and_draws_nothing(tmp_path, no_downloads):
    before = torch.get_rng_state()
    dry_run_network(
        Network(arch=f"timm/{DEIT}", args={"depth": 1}, weights="pretrained"),
        5,
        3,
        (32, 32),
        tmp_path,
        split_classifier,
        use_ste,
    )
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("settings", "surgery", "message"),
    [
        ({"arch": "timm/resnett18"}, None, "Did you mean `resnet18`"),
        ({"arch": "timm/resnet18.a1_in1"}, None, "Did you mean `resnet18.a1_in1k`"),
        ({"arch": "timm/test_resnet", "args": {"dropp": 1}}, None, "dropp"),
        ({"arch": "timm/test_resnet", "args": {"features_only": True}}, None, "must return logits"),
        (
            {"arch": f"timm/{DEIT}", "args": {"depth": 1, "img_size": 64}},
            None,
            r"cannot take images of shape \(3, 32, 32\)",
        ),
        ({"arch": "timm/mobilenetv3_small_050", "weights": "pretrained"}, use_ste, "hidden dense"),
        ({"arch": "timm/lcnet_035", "weights": "pretrained"}, None, "no published weights"),
        ({"arch": "timm/cait_xxs24_224", "args": {"depth": 1}, "weights": "pretrained"}, None, "`resize` to 224"),
        ({"arch": "timm/volo_d1_224"}, split_classifier, "INE cannot split"),
        ({"arch": "timm/test_resnet"}, partial(split_classifier, heads=999), "more than the network's"),
    ],
)
def test_a_timm_model_that_cannot_train_is_refused(tmp_path, no_downloads, settings, surgery, message):
    with pytest.raises(UserError, match=message):
        dry_run_network(Network(**settings), 5, 3, (32, 32), tmp_path, *[surgery] * bool(surgery))


def test_a_fault_in_a_users_file_is_refused_with_its_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "faulty_net.py").write_text("def net(classes): return nn.Linear(3, classes)")
    with pytest.raises(UserError, match=r"faulty_net:net cannot be built .*name 'nn' is not defined"):
        dry_run_network(Network(arch="faulty_net:net"), 5, 3, (8, 8), tmp_path)


class Own(nn.Module):
    """`run` is its forward pass, and `layers` are defined in the order given."""

    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, shape in layers.items():
            self.add_module(name, nn.Linear(*shape))

    def forward(self, x):
        return self.run(self, x.flatten(1))


TWO_HEADS = Own(lambda net, x: net.a(net.body(x)) + net.b(net.body(x)), body=(4, 6), a=(6, 5), b=(6, 5))
HEAD_FIRST = Own(lambda net, x: net.a(net.body(x)), a=(6, 5), body=(4, 6))


@pytest.mark.parametrize(
    ("model", "surgery", "message"),
    [
        (TWO_HEADS, split_classifier, "INE cannot split it at `b`"),
        (HEAD_FIRST, split_classifier, "INE cannot split it at `body`"),
        (HEAD_FIRST, use_ste, "`a` would become one"),
        (Own(lambda net, x: net.a(x).log_softmax(1), a=(4, 5)), split_classifier, "INE cannot split it at `a`"),
        (Own(lambda net, x: net.a(x @ net.body.weight.mT), body=(4, 6), a=(6, 5)), use_ste, "not read their weights"),
    ],
)
def test_surgery_that_would_be_silently_wrong_is_refused(model, surgery, message):
    with pytest.raises(UserError, match=message):
        try_model(model, "it", 5, torch.randn(3, 1, 2, 2), surgery)


@pytest.mark.parametrize(("model", "heads"), [(TWO_HEADS, ["a", "b"]), (HEAD_FIRST, ["a"])])
def test_a_users_network_can_name_its_classifier(model, heads):
    model = copy.deepcopy(model)
    model.__class__ = type("Named", (Own,), {"get_classifier": lambda net: [getattr(net, name) for name in heads]})
    try_model(model, "it", 5, torch.randn(3, 1, 2, 2), split_classifier, use_ste)
    assert (classifier_names(model), list(hidden_layers(model))) == (heads, ["body"])
