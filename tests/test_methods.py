"""What every built-in method owes the pipeline."""

import pytest

from ensemblab.config.search import Range
from ensemblab.methods import built_in


@pytest.mark.parametrize("method", built_in().values())
def test_a_search_has_at_most_two_settings_and_only_values_that_they_take(method):
    assert len(method.search) <= 2
    for name, space in method.search.items():
        default = getattr(method.Settings(), name)
        assert space.low <= default <= space.high if isinstance(space, Range) else default in space
        for value in (space.low, space.high) if isinstance(space, Range) else space:
            assert getattr(method.Settings.model_validate({name: value}), name) == value
