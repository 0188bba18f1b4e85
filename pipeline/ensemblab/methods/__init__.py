"""One file for each method: what it adds to the loop."""

from importlib import import_module

from ensemblab.config.specs import Job
from ensemblab.training.method import Method


def method_class(job: Job) -> type[Method]:
    """Imports that method's file alone, so a stage runs no code that it does not depend on."""
    module, _, name = job.code.partition(":")
    found: type[Method] = getattr(import_module(f"{__name__}.{module}"), name)
    return found
