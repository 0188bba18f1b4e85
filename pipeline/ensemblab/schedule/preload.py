"""What the workers' server does once, so that no job has to."""

import gc

from ensemblab.config.numerics import register, source_digest
from ensemblab.config.specs import DataSpec, Job
from ensemblab.methods import built_in
from ensemblab.schedule import job  # noqa: F401

register()
source_digest()
DataSpec.model_rebuild()
Job.model_rebuild()
for method in built_in().values():
    method.Settings.model_rebuild()
gc.freeze()  # or each worker's collector would copy these pages by touching them
