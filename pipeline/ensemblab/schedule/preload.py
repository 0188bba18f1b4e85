"""What the workers' server does once, so that no job has to."""

import gc

import ensemblab.cli.app  # noqa: F401  # each worker imports its driver's main module again
from ensemblab.config.numerics import register, source_digest
from ensemblab.config.specs import DataSpec, Job
from ensemblab.methods import built_in
from ensemblab.schedule import job  # noqa: F401

register()
source_digest()
for settings in (DataSpec, Job, *(method.Settings for method in built_in().values())):
    settings.model_rebuild()
gc.freeze()  # or each worker's collector would copy these pages by touching them
