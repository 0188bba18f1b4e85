"""A process that pays for importing torch once, and forks a fresh child for each command.

It is run by its path and imports nothing of ensemblab, so each child imports the study's own source
as it stands at that moment. It never computes: CUDA and OpenMP's threads do not survive a fork.

Standard input brings a line of JSON for each command, and standard output answers with its exit
status. When standard input closes, for whatever reason, the command is stopped and this process ends.
"""

import gc
import importlib
import json
import os
import re
import runpy
import select
import signal
import sys
import time
from contextlib import suppress
from typing import Any

STAGE = re.compile(r"python -m (stages\.\w+)((?: [\w./@=+:,-]+)*)")  # nothing that a shell would expand
FOR_ALL = (
    "numpy",
    "pydantic.main",
    "pydantic.fields",
    "pydantic.types",
    "ruamel.yaml",
    "safetensors.numpy",
    "filelock",
)
# torch.optim imports torch._dynamo on first use, which takes nearly as long as torch itself.
PRELOADED = {"stages.train": ("torch", "torch._dynamo", "safetensors.torch")}
GRACE_SECONDS = 30
IDLE_SECONDS = 600


def serve() -> dict[str, Any] | None:
    """Returns only in a child, with its request, or with None when there is no more to do."""
    answers = os.dup(1)
    os.dup2(2, 1)  # what a library prints is no answer
    while select.select([0], [], [], IDLE_SECONDS)[0] and (line := sys.stdin.buffer.readline()):
        request: dict[str, Any] = json.loads(line)
        if stage := STAGE.fullmatch(request["command"]):
            _preload(FOR_ALL + PRELOADED.get(stage[1], ()))
        child = os.fork()
        if child == 0:
            os.close(answers)
            return request
        with suppress(OSError):
            os.setpgid(child, child)
        status = _wait(child)
        with suppress(BrokenPipeError):
            os.write(answers, f"{status}\n".encode())
    return None


def _preload(modules: tuple[str, ...]) -> None:
    if all(module in sys.modules for module in modules):
        return
    # With this set, a library that asks whether there is a GPU does not start CUDA.
    check = "PYTORCH_NVML_BASED_CUDA_CHECK"
    before, os.environ[check] = os.environ.get(check), "1"
    for module in modules:
        with suppress(Exception):  # the stage will meet the same error, and log it
            importlib.import_module(module)
    if before is None:
        del os.environ[check]
    else:
        os.environ[check] = before
    gc.freeze()  # or each child's collector would copy these pages by touching them


def _wait(child: int) -> int:
    """The child's exit status, negative for a signal. Stopping it stops its whole process group."""
    deadline, pause = None, 0.001
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if deadline is None and select.select([0], [], [], pause)[0]:
            _signal(child, signal.SIGTERM)
            deadline = time.monotonic() + GRACE_SECONDS
        elif deadline is not None:
            time.sleep(pause)
            if time.monotonic() > deadline:
                _signal(child, signal.SIGKILL)
        pause = min(pause * 1.5, 0.05)
    if deadline is not None:
        _signal(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(ended[1])


def _signal(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def become(request: dict[str, Any]) -> None:
    """Turn this child into the command, as a shell would have started it."""
    os.setpgid(0, 0)
    log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    for descriptor, source in ((0, os.open(os.devnull, os.O_RDONLY)), (1, log), (2, log)):
        os.dup2(source, descriptor)
    os.chdir(request["folder"])
    os.environ.update(request["variables"], PWD=request["folder"])
    stage = STAGE.fullmatch(request["command"])
    torch = sys.modules.get("torch")
    if not stage or (torch and torch.cuda._is_in_bad_fork()):
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would hand that on
            signal.signal(number, signal.SIG_DFL)
        os.execvp(request["shell"][0], [*request["shell"], request["command"]])
    if torch:
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    if random := sys.modules.get("numpy.random"):
        random.seed()  # or every child would draw the parent's numbers
    sys.path.insert(0, request["folder"])
    importlib.invalidate_caches()
    sys.argv = [stage[1], *stage[2].split()]
    runpy.run_module(stage[1], run_name="__main__", alter_sys=True)


if __name__ == "__main__" and (accepted := serve()):
    become(accepted)
