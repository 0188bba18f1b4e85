"""Names: of the tables and figures that each family of methods has one of, and of arms in a sentence."""

from collections.abc import Iterable

from ensemblab.analysis.arms import Arm
from ensemblab.analysis.comparisons import is_plain_training

_SUBTITLES = {"ste": "STE layers", "transfer": "transfer learning", "compare": "the arms of compare"}


def spoken(arm: Arm) -> str:
    """Its label, in words that need no knowledge of the paper."""
    return f"ordinary fine-tuning ({arm.label})" if is_fine_tuning(arm) else arm.label


def glossary(arms: Iterable[Arm]) -> str:
    """To follow a caption."""
    return "".join({f" {arm.label} is ordinary fine-tuning." for arm in arms if is_fine_tuning(arm)})


def is_fine_tuning(arm: Arm) -> bool:
    return arm.info.family == "transfer" and is_plain_training(arm)


def for_family(family: str, name: str, title: str, families: Iterable[str] = ()) -> tuple[str, str]:
    """The file's name and the title. The plain ones are INE's or, among `families` without it, those of `compare`."""
    plain = family == "ine" or (family == "compare" and "ine" not in families)
    return (name, title) if plain else (f"{family}_{name}", f"{title}, {_SUBTITLES[family]}")
