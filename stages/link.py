"""Link the images that a user's CSV lists, so that DVC can watch them."""

import sys

from ensemblab.config.specs import DataSpec
from ensemblab.errors import plain_errors
from ensemblab.sources.links import link_images
from ensemblab.study import Study

if __name__ == "__main__":
    with plain_errors():
        study = Study.here()
        link_images(DataSpec.model_validate_json(study.data_spec(sys.argv[1]).read_bytes()), study)
