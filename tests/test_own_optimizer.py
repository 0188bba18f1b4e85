"""A method's own optimiser, and what a restart keeps of all that a method holds."""

import copy
import itertools
import multiprocessing
import os
import signal

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ensemblab import Method
from ensemblab.errors import UserError
from ensemblab.plan.declarations import mistakes
from ensemblab.training import checkpoint
from ensemblab.training.checkpoint import Checkpoints
from ensemblab.training.flops import training_flops
from ensemblab.training.snapshot import effect
from jobs import changed, prepared, train, trainer_of
from studies import NO_GRID, make_study, tiny_params, write_npz
from tape import Tapes
from test_docs import examples
from test_resume import content

MANUAL = examples("own-method.md")[1]
exec(MANUAL, printed := {"__name__": "manual"})
Sam = printed["Sam"]
NETWORK = """
from torch import nn

def normed(classes, channels, size):
    layers = nn.Conv2d(channels, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, classes))
"""


class Lion(torch.optim.Optimizer):
    """With a count in each place where an optimiser might keep one, and a rate that depends on all three."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 0.01, "weight_decay": 0.0, "betas": (0.9, 0.99), "count": 0})
        self.count = 0

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and closure()
        self.count += 1
        for group in self.param_groups:
            group["count"] += 1
            for p in group["params"]:
                state, (fast, slow) = self.state[p], group["betas"]
                state["count"] = state.get("count", 0) + 1
                average = state.setdefault("average", torch.zeros_like(p))
                lr = group["lr"] * 3 / (self.count + group["count"] + state["count"])
                p.mul_(1 - lr * group["weight_decay"]).sub_(average.lerp(p.grad, 1 - fast).sign(), alpha=lr)
                average.lerp_(p.grad, 1 - slow)
        return loss


def using(make):
    return type("Using", (Method,), {"bring_optimizer": lambda _, groups: make(groups), "capturable": True})


class Restarted(using(Lion)):
    def between_steps(self, done, optimizer):
        self.loops_optimizer = optimizer
        if done in (2, 10):
            optimizer.reset()


class InLoss(Method):
    def __post_init__(self):
        self.optimizer = Lion(self.model.parameters())
        self.decay = torch.optim.lr_scheduler.StepLR(self.optimizer, 4, 0.5)

    def loss(self, images, labels):
        loss, logits = super().loss(images, labels)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.decay.step()
        return loss.detach().requires_grad_(), logits


class Tempered(Method):
    """Its optimiser applies the gradient that the step before left, to a weight outside the model."""

    def __post_init__(self):
        self.heat = nn.Parameter(torch.ones(()))
        self.helpers = {"heat": [torch.optim.Adam([self.heat], 0.1)]}

    def loss(self, images, labels):
        self.helpers["heat"][0].step()
        self.heat.grad = None
        logits = self.model(images) * self.heat
        return self.criterion(logits, labels), logits


class Remembering(Method):
    def __post_init__(self):
        self.total = self.last = torch.zeros(self.classes)
        self.seen, self.slow, self.bias = [], copy.deepcopy(self.model), self.model[-1].bias.detach()[1:]

    def loss(self, images, labels):
        logits = self.model(images)
        with torch.no_grad():
            self.slow.train()(images)
            shift = self.total / 9 + self.last + len(self.seen) * self.bias.sum() * self.slow.eval()(images)
            self.total += logits.mean(0)
        self.last = logits.detach()[0]
        self.seen.append(len(images))
        return self.criterion(logits + shift, labels), logits


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    folder, model = (
        tmp_path_factory.mktemp("own"),
        {"arch": "optimised:normed", "epochs": 4, "lr": 0.05, "batch_size": 32},
    )
    compare = {"datasets": ["toy"], "models": ["cnn"], "arms": {"plain": {}, "sam": {"method": "manual:Sam"}}}
    params = tiny_params(write_npz(folder / "toy.npz"), models={"cnn": model}, ine=NO_GRID, compare=compare)
    study = make_study(folder / "study", params)
    (study.methods / "manual.py").write_text(MANUAL)
    (study.networks / "optimised.py").write_text(NETWORK)
    return study, prepared(study)


@pytest.fixture
def make(planned, tmp_path):
    def trainer(method, graphs=None, precision="auto", **recipe):
        job = changed(planned[1].jobs[0], precision=precision, **{f"recipe__{k}": v for k, v in recipe.items()})
        return trainer_of(planned[0], job, tmp_path, method=method, graphs=graphs)

    return trainer


def outcome(trainer):
    list(trainer.epochs())
    weights = {name: each.tolist() for name, each in trainer.method.model.state_dict().items()}
    return [row | {"seconds": 0} for row in trainer.history], weights


def batches(trainer):
    """The first epoch's, each with its rate."""
    for step, draws in enumerate(trainer.load_epoch(1).split(32, dim=1)):
        yield *trainer.step.feed.batch(draws), trainer.method.rate(step)


def test_the_manuals_sam_follows_the_papers_rule_and_logs_and_normalises_by_its_first_pass(make):
    trainer, losses, correct = make(Sam, weight_decay=0.1, warmup=0.3), [], 0
    model = copy.deepcopy(trainer.method.model).train()
    velocities = [torch.zeros_like(p) for p in model.parameters()]
    for images, labels, rate in batches(trainer):
        losses.append(F.cross_entropy(logits := model(images), labels))
        correct += (logits.argmax(1) == labels).sum()
        first, uphill = torch.autograd.grad(losses[-1], list(model.parameters())), copy.deepcopy(model)
        for p, gradient in zip(uphill.parameters(), first, strict=True):
            p.data += 0.05 * gradient / sum(each.square().sum() for each in first).sqrt()
        second = torch.autograd.grad(F.cross_entropy(uphill(images), labels), list(uphill.parameters()))
        for p, velocity, gradient in zip(model.parameters(), velocities, second, strict=True):
            p.data -= rate * velocity.mul_(0.9).add_(gradient + 0.1 * p.data)
    torch.testing.assert_close(trainer.train_epoch(1), (torch.stack(losses), correct))
    torch.testing.assert_close(trainer.method.model.state_dict(), model.state_dict())


def test_lion_follows_a_plain_loop_and_starts_afresh_when_it_is_reset(make):
    trainer = make(Restarted, weight_decay=0.5, decay_all=False, warmup=0.3)
    model, averages = copy.deepcopy(trainer.method.model).train(), {}
    for count, (images, labels, rate) in zip((1, 2, 1), batches(trainer), strict=True):
        gradients = torch.autograd.grad(F.cross_entropy(model(images), labels), list(model.parameters()))
        for p, gradient in zip(model.parameters(), gradients, strict=True):
            average = averages[p] if count > 1 else 0
            p.data -= rate / count * ((0.9 * average + 0.1 * gradient).sign() + 0.5 * (p.ndim > 1) * p.data)
            averages[p] = 0.99 * average + 0.01 * gradient
    trainer.train_epoch(1)
    ours, expected = (each.state_dict() for each in (trainer.method.model, model))
    for name in ("0.weight", "1.weight", "1.bias", "5.weight", "5.bias"):  # 0.bias has the sign of rounding errors
        torch.testing.assert_close(ours[name], expected[name])


@pytest.mark.parametrize("body_lr", [0.0, 0.3, 1.0])
def test_torchs_sgd_trains_as_the_recipes_does(make, body_lr):
    recipe = {"body_lr": body_lr, "weight_decay": 0.1, "decay_all": False, "clip_norm": 0.2, "schedule": "cosine"}
    own, built_in = make(using(lambda groups: torch.optim.SGD(groups, momentum=0.9)), **recipe), make(Method, **recipe)
    for trainer in (own, built_in):
        list(trainer.epochs())
    torch.testing.assert_close(own.method.model.state_dict(), built_in.method.model.state_dict())


def test_a_reset_gives_back_the_state_that_an_optimiser_is_made_with(make):
    trainer = make(using(lambda groups: torch.optim.Adagrad(groups, initial_accumulator_value=0.5)))
    trainer.train_epoch(1)
    weights = copy.deepcopy(trainer.method.model.state_dict())
    trainer.optimizer.reset()
    assert {(float(s["step"]), float(s["sum"].max())) for s in trainer.optimizer.own.state.values()} == {(0, 0.5)}
    torch.testing.assert_close(trainer.method.model.state_dict(), weights, rtol=0, atol=0)


def test_each_pass_counts_in_the_flops(make):
    plain, lion, sam = (make(method) for method in (Method, using(Lion), Sam))
    once = training_flops(plain.step)
    assert (training_flops(lion.step), training_flops(sam.step)) == (once, 2 * once)


METHODS = {
    "sam": Sam,
    "lion": using(Lion),
    "reset": Restarted,
    "adam": using(lambda groups: torch.optim.Adam(groups, fused=True)),
    "lbfgs": using(lambda groups: torch.optim.LBFGS([groups[0] | {"params": groups[0]["params"][-2:]}], max_iter=3)),
    "in loss": InLoss,
    "tempered": Tempered,
    "remembering": Remembering,
}


@pytest.mark.parametrize("name", METHODS)
def test_a_job_that_resumes_after_every_epoch_gives_the_same_bits(make, tmp_path, name):
    trainer = make(METHODS[name])
    for _ in range(3):
        next(trainer.epochs())
        Checkpoints(tmp_path, trainer).save()
        trainer = make(METHODS[name])
        assert Checkpoints(tmp_path, trainer).restore()
    assert outcome(trainer) == outcome(make(METHODS[name]))


@pytest.mark.parametrize("name", ["sam", "lion", "adam", "lbfgs", "in loss"])
def test_a_step_that_is_undone_leaves_no_trace(make, name):
    trainer = make(METHODS[name])
    for epoch in (1, 2):  # before and after the state is made
        trainer.load_epoch(epoch)
        assert effect(trainer.step, 0).tensors["update"].any()
        next(trainer.epochs())
    assert outcome(trainer) == outcome(make(METHODS[name]))


def train_and_die(study, plan, job):
    checkpoint.WORK_PER_SAVE = 0
    Method.between_steps = lambda _, done, __: done == 8 and os.kill(os.getpid(), signal.SIGKILL)
    train(study, plan, job)


def test_a_killed_job_of_the_manuals_sam_resumes_to_the_same_bits(planned, capsys):
    study, plan = planned
    plain, sam = (train(study, plan, job).outcome.flops_training for job in plan.jobs)
    assert sam == 2 * plain
    uninterrupted = content(study, job := plan.jobs[1])
    process = multiprocessing.get_context("spawn").Process(target=train_and_die, args=(study, plan, job))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    train(study, plan, job)
    assert "resuming after epoch 2" in capsys.readouterr().out
    assert content(study, job) == uninterrupted


def test_an_optimiser_that_is_made_in_a_step_is_named_and_the_job_starts_again(make, tmp_path, capsys):
    class Late(InLoss):
        def __post_init__(self):
            pass

        def loss(self, images, labels):
            if not hasattr(self, "optimizer"):
                super().__post_init__()
            return super().loss(images, labels)

    first, second = make(Late), make(Late)
    list(itertools.islice(first.epochs(), 2))
    Checkpoints(tmp_path, first).save()
    assert not Checkpoints(tmp_path, second).restore()
    assert "lacks a new Lion, which the method did not make in `__post_init__`" in capsys.readouterr().err
    assert outcome(second) == outcome(first)


def test_a_view_of_a_weight_that_is_made_in_a_step_is_not_replaced_by_a_copy(make, tmp_path):
    class Viewing(Method):
        def end_step(self):
            self.bias = self.model[-1].bias.detach()

    next((first := make(Viewing)).epochs())
    Checkpoints(tmp_path, first).save()
    assert not Checkpoints(tmp_path, make(Viewing)).restore()


def test_fp16_is_refused(make):
    with pytest.raises(UserError, match="cannot train in fp16"):
        make(Sam, precision="fp16")


def test_its_step_is_never_captured(make, capsys):
    make(using(torch.optim.SGD), graphs := Tapes()).train_epoch(1)
    assert graphs.captures == 0
    assert "because its method brings its own optimiser" in capsys.readouterr().out


def test_an_optimiser_that_ignores_its_groups_or_its_closure_is_refused(make):
    class Deaf(torch.optim.SGD):
        def step(self, closure):
            super().step()

    for wrong in (lambda groups: Lion(groups[0]["params"]), lambda groups: [Lion(groups)]):
        with pytest.raises(UserError, match="must return a torch optimiser whose groups all have an `lr_share`"):
            make(using(wrong))
    with pytest.raises(UserError, match=r"Deaf\.step must call its closure"):
        make(using(Deaf)).train_epoch(1)


@pytest.mark.parametrize("name", ["optimizer", "optimizers", "make_optimizer", "build_optimizer", "lion_optimizer"])
def test_a_method_may_use_names_like_the_hooks(name):
    assert not list(mistakes(type("Mine", (Method,), {name: lambda self: None})))
