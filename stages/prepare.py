"""Turn one data set's source into arrays, and describe it."""

import sys

from ensemblab.config.specs import DataSpec
from ensemblab.errors import plain_errors
from ensemblab.sources.prepare import prepare
from ensemblab.study import Study

if __name__ == "__main__":
    with plain_errors():
        study = Study.here()
        prepare(DataSpec.model_validate_json(study.data_spec(sys.argv[1]).read_bytes()), study)
