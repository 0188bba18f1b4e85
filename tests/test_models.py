from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ensemblab import SplitHeads, STELinear, build_model, fold, ine_loss, split_classifier, use_ste
from ensemblab.config.catalog import ARCHITECTURES
from ensemblab.errors import UserError
from ensemblab.models.architectures import SlidingPool
from ensemblab.models.ste import keep_mask
from ensemblab.models.surgery import classifier_names, classifier_shape, dense_layers, replace_dropout


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("arch", "classes", "published"),
    [
        ("vgg16", 10, 15_245_130),
        ("vgg16", 100, 15_291_300),
        ("preresnet164", 10, 1_703_258),
        ("preresnet164", 100, 1_726_388),
        ("wrn28x10", 10, 36_489_290),
        ("wrn28x10", 100, 36_546_980),
    ],
)
def test_parameter_counts_are_those_of_the_authors_networks(arch, classes, published):
    with torch.device("meta"):
        assert sum(p.numel() for p in build_model(arch, classes=classes).parameters()) == published


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize(("channels", "size"), [(3, 32), (1, 28)])
def test_each_network_is_as_the_catalogue_says(arch, channels, size):
    facts = ARCHITECTURES[arch]
    with torch.device("meta"):
        model = build_model(arch, 7, channels, size)
        assert model(torch.zeros(2, channels, size, size)).shape == (2, 7)
    classifier = model.get_submodule(classifier_names(model)[-1])
    assert classifier_shape(classifier) == (facts.features, 7)
    assert isinstance(classifier, nn.Linear) == facts.linear_classifier
    assert (len(dense_layers(model)) > 1) == facts.hidden_dense


@pytest.mark.parametrize(("arch", "args"), [("wrn28x10", {"depth": 10, "width": 2}), ("preresnet164", {"width": 2})])
def test_the_catalogue_follows_the_width(arch, args):
    assert build_model(arch, **args).classifier.in_features == ARCHITECTURES[arch].features_with(args)


@pytest.mark.parametrize(("heads", "widths"), [(1, [10]), (2, [5, 5]), (3, [4, 3, 3]), (10, [1] * 10)])
def test_each_head_depends_on_its_own_slice_alone(heads, widths):
    layer = SplitHeads(10, 4, heads)
    jacobian = torch.autograd.functional.jacobian(layer, torch.randn(1, 10))
    reads = jacobian.abs().sum((1, 2, 3)) > 0
    assert torch.equal(reads, torch.block_diag(*(torch.ones(1, width) for width in widths)).bool())


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("heads", [1, 2, 3])
def test_folded_heads_give_the_mean_of_the_logits(heads, split):
    layer, x = SplitHeads(10, 4, heads, split), torch.randn(5, 10)
    assert type(layer.fold()) is nn.Linear
    torch.testing.assert_close(layer.fold()(x), layer(x).mean(0))


@pytest.mark.parametrize("split", [True, False])
def test_heads_started_from_the_teacher_equal_it(split):
    teacher, x = build_model("small-cnn").eval(), torch.randn(2, 3, 32, 32)
    student = split_classifier(teacher, 3, split, "teacher").eval()
    torch.testing.assert_close(student(x).mean(0), teacher(x))


def test_ine_replaces_all_three_of_vggs_dense_layers():
    student = split_classifier(build_model("vgg16", 100), heads=2)
    assert [tuple(layer.weight.shape) for layer in dense_layers(student).values()] == [(100, 256)] * 2
    with pytest.raises(UserError, match="one linear layer"):
        split_classifier(build_model("vgg16"), head_init="teacher")


@pytest.mark.parametrize("noise", ["dropout", "dropconnect"])
def test_an_ste_layer_in_eval_mode_is_the_mean_of_its_members(noise):
    layer, x = STELinear(6, 4, members=3, noise=noise).eval(), torch.randn(5, 6)
    nn.init.normal_(layer.bias)
    expected = sum(F.linear(x, layer.weight[i], layer.bias[i]) for i in range(3)) / 3
    torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(layer.fold()(x), expected)


@pytest.mark.parametrize("p", [0.5, 0.25, 0.3])
@pytest.mark.parametrize("noise", ["dropout", "dropconnect"])
def test_a_training_ste_layer_and_its_gradients_follow_the_literal_equations(noise, p):
    layer, x = STELinear(6, 4, 3, p, noise), torch.randn(5, 6)
    nn.init.normal_(layer.bias)
    torch.manual_seed(1)
    mask = keep_mask(torch.empty(5, 3, 4) if noise == "dropout" else layer.weight, p) / (1 - p)
    if noise == "dropout":
        literal = sum(mask[:, i] * F.linear(x, layer.weight[i], layer.bias[i]) for i in range(3)) / 3
    else:
        literal = sum(F.linear(x, mask[i] * layer.weight[i], layer.bias[i]) for i in range(3)) / 3
    torch.manual_seed(1)
    output = layer(x)
    torch.testing.assert_close(output, literal)
    gradients = [torch.autograd.grad(y.square().sum(), list(layer.parameters())) for y in (output, literal)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("p", [0.5, 0.25, 0.3])
def test_masks_drop_at_the_rate_and_independently(p):
    mask = keep_mask(torch.empty(20_000, 64), p).float()
    assert (mask.mean(0) - (1 - p)).abs().max() < 0.02
    assert (torch.corrcoef(mask.T) - torch.eye(64)).abs().max() < 0.04


def test_each_member_is_glorot_uniform_on_its_own_shape():
    layer, bound = STELinear(300, 100), (6 / 400) ** 0.5
    assert layer.weight.abs().amax((1, 2)).tolist() == pytest.approx([bound] * 8, rel=0.01)
    assert not layer.bias.any()
    assert not torch.equal(layer.weight[0], layer.weight[1])


def test_ste_on_vgg_folds_back_into_a_stock_vgg():
    model, x = use_ste(build_model("vgg16"), members=2).eval(), torch.randn(2, 3, 32, 32)
    assert [type(m) for m in model.classifier if hasattr(m, "weight")] == [STELinear, STELinear, nn.Linear]
    stock = build_model("vgg16").eval()
    stock.load_state_dict(fold(model).state_dict())
    torch.testing.assert_close(stock(x), model(x))


def test_ste_without_a_hidden_dense_layer_is_refused():
    with pytest.raises(UserError, match="hidden dense"):
        use_ste(build_model("small-cnn"))


@pytest.mark.parametrize("p", [0.0, 0.5])
def test_dropout_follows_the_hidden_activations_and_replaces_the_networks_own(p):
    model = nn.Sequential(nn.Dropout(0.9), nn.Linear(4, 4000), nn.Sigmoid(), nn.Linear(4000, 2))
    replace_dropout(model, p)
    dropped = []
    for layer in (model[1], model[3]):
        layer.register_forward_hook(lambda _, inputs, __: dropped.append(float((inputs[0] == 0).float().mean())))
    model(torch.ones(3, 4))
    model.eval()(torch.ones(3, 4))
    assert dropped == pytest.approx([0, p, 0, 0], abs=0.03)


def test_lenets_pooling_is_average_pooling_with_stride_one():
    maps = torch.randn(3, 6, 9, 7)
    torch.testing.assert_close(SlidingPool()(maps), F.avg_pool2d(maps, 2, stride=1))


def perceptron():
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 3))


def frozen(model):
    return [name for name, parameter in model.named_parameters() if not parameter.requires_grad]


@pytest.mark.parametrize("surgery", [split_classifier, use_ste])
def test_frozen_layers_are_kept_on_request(surgery):
    model = perceptron()
    model[0].requires_grad_(False)
    assert frozen(surgery(model)) == []
    kept = surgery(model, keep_frozen=True)
    assert frozen(kept) == frozen(fold(kept)) == frozen(model) == ["0.weight", "0.bias"]
    assert torch.equal(fold(kept)[0].weight, model[0].weight)


def test_a_wholly_frozen_network_gets_trainable_heads_and_no_ste_layer():
    model = perceptron().requires_grad_(False)
    assert frozen(split_classifier(model, keep_frozen=True)) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    with pytest.raises(UserError, match="Every hidden dense layer is frozen"):
        use_ste(model, keep_frozen=True)


@pytest.mark.parametrize("noise", ["dropout", "dropconnect"])
def test_copied_members_preserve_the_function_and_then_learn_apart(noise):
    model, x = perceptron().eval(), torch.randn(50, 4)
    network = use_ste(model, noise=noise, member_init="copy")
    torch.testing.assert_close(network(x), model(x))
    network.train()(x).square().sum().backward()
    assert not torch.equal(*network[0].weight.grad[:2])


LOSS = partial(ine_loss, torch.zeros(2, 1, 3), torch.zeros(1, 3), torch.zeros(1).long())


@pytest.mark.parametrize(
    ("function", "option", "value"),
    [
        (partial(split_classifier, perceptron()), "head_init", "Teacher"),
        (partial(split_classifier, perceptron()), "split", "false"),
        (partial(split_classifier, perceptron()), "keep_frozen", "no"),
        (partial(use_ste, perceptron()), "noise", "Dropout"),
        (partial(use_ste, perceptron()), "member_init", "copied"),
        (partial(use_ste, perceptron()), "keep_frozen", "no"),
        (partial(STELinear, 2, 2), "noise", "drop_connect"),
        (partial(STELinear, 2, 2), "bias", "none"),
        (partial(SplitHeads, 2, 2), "split", "no"),
        (LOSS, "objective", "L2"),
        (LOSS, "reduction", "Sum"),
        (partial(LOSS, "none"), "reduction", "Sum"),
    ],
)
def test_a_misspelt_option_is_refused(function, option, value):
    with pytest.raises(ValueError, match=f"{option}.*{value}"):
        function(**{option: value})


@pytest.mark.parametrize("name", ["5", "1"])
def test_a_classifier_that_is_absent_or_not_dense_is_refused(name):
    with pytest.raises(UserError, match=f"no dense layer at `{name}`"):
        split_classifier(perceptron(), classifier=name)
