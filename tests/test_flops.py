"""FLOP counts, against formulas worked by hand."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ensemblab.data.store import read_info
from ensemblab.runs.planned import read_planned
from ensemblab.training.flops import Counter, inference_flops
from jobs import job_of


@pytest.mark.parametrize("groups", [1, 4])
def test_a_convolution_and_each_of_its_gradients_cost_two_flops_a_multiply_add(groups):
    layer, images = nn.Conv2d(8, 12, 3, stride=2, padding=1, groups=groups), torch.ones(5, 8, 6, 6)
    forward = 2 * (3 * 3) * 12 * (8 // groups) * (3 * 3)
    assert inference_flops(layer, images) == forward
    for passes, wanted in ((2, False), (3, True)):
        with Counter() as counter:
            layer(images.requires_grad_(wanted)).sum().backward()
        assert counter.total == passes * 5 * forward


def test_attention_is_counted_on_a_cpu():
    tokens = torch.ones(1, 2, 5, 8, requires_grad=True)
    with Counter() as counter:
        attended = F.scaled_dot_product_attention(tokens, tokens, tokens)
        assert counter.total == 2 * (2 * 2 * 5 * 5 * 8)
        attended.sum().backward()
    assert counter.total == 7 * (2 * 2 * 5 * 5 * 8)  # the backward pass works the scores out again


def test_counting_does_not_import_the_compiler():
    code = (
        "import sys, torch; from ensemblab.training.flops import inference_flops;"
        "assert inference_flops(torch.nn.Linear(3, 4), torch.ones(2, 3)) == 24;"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_run_records_its_flops_with_its_teachers_passes(trained):
    study, plan = trained
    runs, images = read_planned(study, plan), read_info(study.data("toy")).counts["train"]
    sgd, ine, fge = (runs[job_of(plan, method).name] for method in ("sgd", "ine", "fge"))
    forward = sgd.outcome.flops_inference

    def passes(run):
        return run.outcome.flops_training / (forward * images * run.record.job.recipe.epochs)

    assert 2.5 < passes(sgd) < 3  # the first layer's input needs no gradient
    assert passes(ine) == pytest.approx(passes(sgd) + 1, abs=0.01)
    assert fge.outcome.flops_inference == forward * len(fge.outcome.networks)
    assert all(run.outcome.flops_training and run.outcome.flops_inference for run in runs.values())
