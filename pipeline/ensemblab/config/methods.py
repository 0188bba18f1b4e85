"""What the tables need to know of an arm, and the arms of the papers' three sections."""

from dataclasses import dataclass
from typing import Literal

Paper = Literal["ine", "ste", "transfer"]
Family = Paper | Literal["compare"]
FAMILIES: tuple[Paper, ...] = ("ine", "ste", "transfer")
PHASES = ("teacher", "ine", "ste", "transfer", "compare")  # the training stages, in dvc.yaml's order


@dataclass(frozen=True)
class MethodInfo:
    """An arm. `family` is its section of params.yaml, `stage` the phase that trains it, and `code` its method's class.

    `teacher` is the arm whose run it builds on. An arm that `pools` trains nothing: it averages the probabilities
    of that arm's seeds, or of each of its runs and their own teacher. A `compared` arm has a row in the tables; the
    others only serve as teachers, on a part of the budget. A section's `plain` arm is the baseline of all its others.
    """

    id: str
    label: str
    family: Family
    stage: str | None = None
    code: str | None = None
    teacher: str | None = None
    baselines: tuple[str, ...] = ()
    has_variants: bool = False
    compared: bool = True
    pools: Literal["seeds", "teacher"] | None = None
    plain: bool = False
    budgeted: bool = True


_ALL = (
    MethodInfo("sgd", "SGD", "ine", "teacher", "sgd:Sgd", plain=True),
    MethodInfo("sgd_teacher", "SGD teacher", "ine", "teacher", "sgd:Sgd", compared=False),
    MethodInfo("ine", "INE", "ine", "ine", "ine:Ine", "sgd_teacher", ("sgd",), True),
    MethodInfo("swa", "SWA", "ine", "teacher", "swa:Swa", baselines=("sgd",)),
    MethodInfo("ine_plus", "INE+", "ine", "ine", "ine:Ine", "swa", ("swa",), True),
    MethodInfo("fge", "FGE", "ine", "ine", "fge:Fge", "sgd_teacher", ("sgd",)),
    MethodInfo("ine_plus_plus", "INE++", "ine", None, None, "ine_plus", ("fge",), True, pools="teacher"),
    MethodInfo("deep_ensemble", "Deep ensemble", "ine", teacher="sgd", pools="seeds"),
    MethodInfo("dense", "No regularisation", "ste", "ste", "ste:Dense"),
    MethodInfo("dropout", "Dropout", "ste", "ste", "ste:Dropout", plain=True),
    MethodInfo("ste_dropout", "STE (dropout)", "ste", "ste", "ste:Ste", baselines=("dropout",)),
    MethodInfo("ste_dropconnect", "STE (dropconnect)", "ste", "ste", "ste:SteDropconnect", baselines=("dropout",)),
    MethodInfo("l2", "L²", "transfer", "transfer", "transfer:L2", plain=True),
    MethodInfo("l2_swa", "L² + SWA", "transfer", "transfer", "transfer:L2Swa", baselines=("l2",)),
    MethodInfo("l2sp", "L²-SP", "transfer", "transfer", "transfer:L2Sp", baselines=("l2",)),
    MethodInfo("l2sp_teacher", "L²-SP teacher", "transfer", "transfer", "transfer:L2Sp", compared=False),
    MethodInfo(
        "ine_l2sp", "INE (L²-SP)", "transfer", "transfer", "ine_l2sp:IneL2Sp", "l2sp_teacher", ("l2", "l2sp"), True
    ),
)
METHODS = {method.id: method for method in _ALL}  # in the order of the tables' rows

PLAIN = "plain"


def run_name(dataset: str, model: str, method: str, variant: str, seed: int) -> str:
    """A run's folder under runs/. `variant` is empty for the plain method."""
    arm = f"{method}-{variant or PLAIN}" if method in METHODS and METHODS[method].has_variants else method
    return f"{dataset}/{model}/{arm}/seed{seed}"
