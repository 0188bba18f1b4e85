"""How a user's image becomes stored pixels. At their defaults these keys are left out of every file that has them."""

from typing import Annotated, Literal

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator
from pydantic_core import PydanticCustomError


def _ascending(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    """One message, where the union would give one for each of its branches."""
    refusal = PydanticCustomError("intensity", "should be auto, or two numbers [black, white] with the lower first")
    try:
        valid = validate(value)
    except ValidationError:
        raise refusal from None
    if isinstance(valid, list) and (len(valid) != 2 or valid[0] >= valid[1]):
        raise refusal
    return valid


_UNLESS_NONE = Field(exclude_if=lambda value: value is None)

Fitting = Literal["crop", "pad", "squash"]
Fit = Annotated[Fitting, Field(exclude_if=lambda fit: fit == "crop")]
# The values of a 16-bit or float image that are stored as 0 and as 255: as asked for, and as settled.
Intensity = Annotated[Literal["auto"] | list[float] | None, WrapValidator(_ascending), _UNLESS_NONE]
Window = Annotated[tuple[float, float] | None, _UNLESS_NONE]
