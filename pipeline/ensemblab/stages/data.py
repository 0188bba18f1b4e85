"""The stages that make the data set named on the command line."""

import sys
from collections.abc import Callable

from ensemblab.config.specs import DataSpec
from ensemblab.errors import plain_errors
from ensemblab.study import Study


def run(work: Callable[[DataSpec, Study], object]) -> None:
    with plain_errors():
        study = Study.here()
        work(DataSpec.model_validate_json(study.data_spec(sys.argv[1]).read_bytes()), study)


def link() -> None:
    from ensemblab.sources.watch import link_images

    run(link_images)


def prepare() -> None:
    from ensemblab.sources.prepare import prepare

    run(prepare)
