"""A run's key: all of its spec that its numbers depend on. With its data and its teacher's weights, it names them."""

import hashlib
import json
from typing import Any

from pydantic import BaseModel

from ensemblab.config.numerics import register
from ensemblab.config.specs import Job


def key(job: Job) -> str:
    """As JSON, without what is at its default, so that a new setting changes no key."""
    released: dict[str, Any] = {}
    for code, defaults in register()["defaults"].items():  # its method's, or those that a user's method inherits
        if code == job.code or code.partition(":")[2] in job.revisions:
            released |= defaults
    settings = {name: value for name, value in job.settings.items() if (name, value) not in released.items()}
    stated = _stated(job) | {"settings": settings, "revisions": job.revisions}
    del stated["code"]  # where the class lives; its revision says what it does
    return json.dumps(stated, indent=1, sort_keys=True)


def full_key(job: Job, data: str, teacher: str | None) -> str:
    """A folder's name, from the key and the inputs' digests. No other job can resume from what is in it."""
    return f"{job.name.replace('/', '.')}.{digest(key(job), data, str(teacher))}"


def digest(*parts: str) -> str:
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:16]


def same_settings(one: Job, other: Job) -> bool:
    """Whether their keys differ in the revisions of the code at most."""
    return key(one) == key(other.model_copy(update={"revisions": one.revisions}))


def _stated(spec: BaseModel) -> dict[str, Any]:
    """A default is the released one, so changing it in the source changes the keys of the jobs that rely on it."""
    released, stated = register()["defaults"].get(type(spec).__name__, {}), {}
    for name, field in type(spec).model_fields.items():
        value = getattr(spec, name)
        if isinstance(value, BaseModel):
            stated[name] = _stated(value)
        elif value != released.get(name, field.get_default(call_default_factory=True)):
            stated[name] = value
    return stated
