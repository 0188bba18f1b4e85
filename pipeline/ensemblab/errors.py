"""Failures that a user can mend, and how they reach the terminal."""

import errno
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

TRACEBACK = "ENSEMBLAB_TRACEBACK"
DISK_FULL = "The disk is full. Free some space and run the same command again; the last checkpoint is kept."
OUT_OF_MEMORY = "Out of memory. Go on with `ensemblab run` and fewer --jobs, or lower the model's batch_size."


class UserError(Exception):
    """A mistake in the parameters, data or set-up. The message names the cause and what to do."""


def require_choice(option: str, value: object, *choices: object) -> None:
    """For the Python interface, where a misspelt option must not pass for another."""
    if value not in choices:
        raise ValueError(f"{option} must be one of {', '.join(map(repr, choices))}, not {value!r}")


class Diverged(UserError):
    """A job's loss is no longer finite, from that `step` of its own, in that `epoch` of the budget."""

    def __init__(self, message: str, step: int = 0, epoch: int = 0) -> None:
        super().__init__(message)
        self.step, self.epoch = step, epoch


def damaged(path: Path) -> UserError:
    return UserError(f"{path} is missing, cut short or damaged. Run `dvc repro` to get it back, or `dvc pull --force`.")


def warn(message: str) -> None:
    print(f"warning: {without_credentials(message)}", file=sys.stderr, flush=True)


def without_credentials(text: str) -> str:
    """Blank the `user:password@` part and the query of every address in `text`."""
    return re.sub(r"(://[^\s?]*)\?\S+", r"\1?***", re.sub(r"://\S*@", "://***@", text))


def explain(error: BaseException) -> str | None:
    """A plain message for an error that is not a bug in ensemblab; None for any other."""
    if isinstance(error, UserError):
        return str(error)
    # torch and safetensors report these two through their own exception types, so only the text tells.
    text = str(error).lower()
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "no space left on device" in text:
        return DISK_FULL
    if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
        return OUT_OF_MEMORY
    if found := re.match(r"(.+?) does not have a deterministic implementation", str(error)):
        return (
            f"`deterministic: true` cannot be met on this GPU: torch has no deterministic form of {found[1]}. "
            "Set `deterministic: false`, use a network without that operation, or set ENSEMBLAB_DEVICE=cpu."
        )
    return str(error) if isinstance(error, OSError) else None


@contextmanager
def refusing(fault: str, remedy: str = "") -> Iterator[None]:
    """Around a network's code, or a library's attempt to trace it. Either can raise anything."""
    try:
        yield
    except Exception as error:
        if explain(error):
            raise
        reason = ": ".join(str(e).strip().partition("\n")[0].rstrip(".") for e in (error, error.__cause__) if e)
        raise UserError(f"{fault} ({type(error).__name__}: {reason}). {remedy}".strip()) from error


@contextmanager
def plain_errors() -> Iterator[None]:
    """End the process with a short message for whatever `explain` knows, unless ENSEMBLAB_TRACEBACK is set."""
    try:
        yield
    except KeyboardInterrupt:
        print("\nStopped. Run the same command again to go on from the last checkpoint.", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        message = explain(error)
        if message is None or os.environ.get(TRACEBACK):
            raise
        sys.exit(f"error: {without_credentials(message)}")
