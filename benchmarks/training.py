"""Time ensemblab's real training loop beside a plain baseline. Needs neither DVC nor MLflow.

    python -m benchmarks.training [--cases vgg16,ine] [--rounds 3] [--no-float32]

Each contender lives in a process of its own, so that none inherits another's allocator or peak memory.
They take turns, an epoch of random images at a time, and the median counts.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "pipeline"))

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.baseline import baseline_epoch
from ensemblab.config.methods import METHODS
from ensemblab.config.settings import Distillation, Network, Recipe, SteLayers
from ensemblab.config.specs import Job
from ensemblab.studies.estimate import random_data, untrained
from ensemblab.threads import wait_politely
from ensemblab.training.device import Runtime, set_up

CIFAR_NETWORKS = ("vgg16", "preresnet164", "wrn28x10")


@dataclass(frozen=True)
class Case:
    arch: str
    method: str
    cpu_batches: int  # an epoch's length on a CPU; a GPU gets 50,000 images
    shape: tuple[int, int, int] = (32, 32, 3)
    epochs: int = 300  # the papers' length, which decides whether a GPU compiles

    def job(self) -> Job:
        ste = self.method.startswith("ste")
        return Job(
            method=self.method,
            code=METHODS[self.method].code,
            dataset="random",
            model=self.arch,
            seed=1,
            network=Network(arch=self.arch),
            recipe=Recipe(epochs=self.epochs, lr=1e-4, pad=0 if ste else 4, flip=not ste),
            ine=Distillation() if self.method == "ine" else None,
            ste=SteLayers(restore_best=False) if ste else None,
        )


CASES = {
    "vgg16": Case("vgg16", "sgd", 2),
    "ine": Case("vgg16", "ine", 2, epochs=60),
    "preresnet164": Case("preresnet164", "sgd", 2),
    "wrn28x10": Case("wrn28x10", "sgd", 1),
    "ste_dropout": Case("lenet5", "ste_dropout", 8),
    "ste_dropconnect": Case("lenet5", "ste_dropconnect", 8),
    "default_cnn": Case("small-cnn", "sgd", 36, (28, 28, 1), 10),
    "default_lenet": Case("small-lenet", "ste_dropout", 36, (28, 28, 1), 10),
}

epoch: Callable[[], object]  # of the contender that lives in this process


def enter(images: int, device: torch.device, case: Case, precision: str | None, workers: int) -> None:
    """Make this process ensemblab at `precision` or, with None, the baseline."""
    global epoch
    job, data = case.job(), random_data(case.shape, 10, images)
    if precision is None:
        torch.backends.cudnn.benchmark = True
        multiprocessing.set_start_method("fork", force=True)
        epoch = baseline_epoch(job, data, device, workers)
    else:
        trainer = untrained(job, data, set_up(precision), Path(tempfile.gettempdir()), Path())
        epoch = lambda: trainer.train_epoch(1)  # noqa: E731


def timed_epoch(device: torch.device) -> tuple[float, float]:
    """Seconds, and the peak memory so far in GB."""
    started = time.perf_counter()
    epoch()
    if device.type == "cuda":
        torch.cuda.synchronize()
        return time.perf_counter() - started, torch.cuda.max_memory_allocated() / 1e9
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def leave() -> None:
    """Drop the DataLoader, whose workers would keep this process alive."""
    global epoch
    del epoch


def race(
    case: Case, runtime: Runtime, precisions: list[str], counts: list[int], rounds: int
) -> dict[str, tuple[float, float]]:
    """Images a second and peak memory, for each precision and for the baseline at the best of its worker counts.

    INE is also raced against SGD, since a machine's speed can drift from one case to the next.
    """
    images = 50_000 if runtime.device.type == "cuda" else 128 * case.cpu_batches
    entries = {precision: (case, precision, 0) for precision in precisions}
    entries |= {"sgd": (replace(case, method="sgd"), precisions[0], 0)} if case.method == "ine" else {}
    entries |= {f"workers={n}": (case, None, n) for n in counts}
    with ExitStack() as stack:
        pools = {}
        for name, entry in entries.items():
            arguments = (images, runtime.device, *entry)
            # A process reads this as it starts. The baseline keeps OpenMP's default, as a plain script does.
            os.environ.pop("OMP_WAIT_POLICY", None) if entry[1] is None else wait_politely()
            pools[name] = stack.enter_context(
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), enter, arguments)
            )
            pools[name].submit(int).result()
            stack.callback(pools[name].submit, leave)
        laps = [
            {name: pool.submit(timed_epoch, runtime.device).result() for name, pool in pools.items()}
            for _ in range(rounds + 1)
        ]
    speeds = {name: (images / statistics.median(lap[name][0] for lap in laps[1:]), laps[-1][name][1]) for name in pools}
    return speeds | {"baseline": max(speeds[f"workers={n}"] for n in counts)}


def flop_an_image(case: Case) -> float:
    data = random_data(case.shape, 10, 128)
    trainer = untrained(case.job(), data, Runtime(torch.device("meta"), "float32"), Path(), Path())
    with FlopCounterMode(display=False) as counter:
        trainer.method.loss(*next(trainer.method.bench.feeds["train"].shuffled(torch.Generator())))[0].backward()
    return counter.get_total_flops() / 128


def matmul_rate(runtime: Runtime) -> float:
    """The best FLOP/s of a large matrix product, at the training precision."""
    side = 8192 if runtime.device.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=runtime.device).to(torch.bfloat16 if runtime.precision == "bf16" else None)
    times = []
    for _ in range(10):
        started = time.perf_counter()
        matrix @ matrix
        runtime.wait()
        times.append(time.perf_counter() - started)
    return 2 * side**3 / min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", default=",".join(CASES), type=lambda text: text.split(","))
    parser.add_argument("--workers", type=int, nargs="+", help="the baseline's worker counts to try")
    parser.add_argument("--rounds", default=3, type=int)
    parser.add_argument("--float32", default=True, action=argparse.BooleanOptionalAction, help="also without bf16")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown)}; choose from {', '.join(CASES)}")

    runtime = set_up()
    counts = options.workers or ([4, 8, 16] if runtime.device.type == "cuda" else [0, 1, 2])
    peak, fast = matmul_rate(runtime), runtime.precision
    precisions = list(dict.fromkeys([fast, "float32"] if options.float32 else [fast]))
    print(f"{runtime.name}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print(f"Matrix product in {fast}: {peak / 1e9:,.0f} GFLOP/s\n")
    print(
        f"| Case | Baseline, images/s | {fast}, images/s | Ratio | Ratio in float32 | Peak GB (baseline) | Of matmul |"
    )
    print("| --- |" + " ---: |" * 6)
    results = {}
    for name in options.cases:
        results[name] = speeds = race(CASES[name], runtime, precisions, counts, options.rounds)
        (ours, memory), (plain, plain_memory) = speeds[fast], speeds["baseline"]
        in_float32 = f"{speeds['float32'][0] / plain:.2f}" if "float32" in speeds else "-"
        print(
            f"| {name} | {plain:,.1f} | {ours:,.1f} | {ours / plain:.2f} | {in_float32} | "
            f"{memory:.1f} ({plain_memory:.1f}) | {ours * flop_an_image(CASES[name]) / peak:.0%} |",
            flush=True,
        )
    if set(CIFAR_NETWORKS) <= set(results):
        ratios = [results[name][fast][0] / results[name]["baseline"][0] for name in CIFAR_NETWORKS]
        print(f"\nGeometric mean of the three CIFAR networks' ratios: {statistics.geometric_mean(ratios):.2f}")
    if "ine" in results:
        print(f"An INE step costs {results['ine']['sgd'][0] / results['ine'][fast][0]:.2f} SGD steps")


if __name__ == "__main__":
    main()
