"""The register of methods: what each is called, where it runs, and what it is compared with."""

from dataclasses import dataclass
from typing import Literal, get_args

Family = Literal["ine", "ste", "transfer"]
FAMILIES: tuple[Family, ...] = get_args(Family)


@dataclass(frozen=True)
class MethodInfo:
    """`family` is the section of params.yaml that lists the method's data sets and models.

    `stage` is its group in dvc.yaml and `code` its class under ensemblab.methods; a method without
    them is derived from other runs by the report. `teacher` is the method whose run it builds on.
    A `compared` method has a row in the tables: the others only serve as teachers, on a part of the budget.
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


_ALL = (
    MethodInfo("sgd", "SGD", "ine", "teacher", "sgd:Sgd"),
    MethodInfo("sgd_teacher", "SGD teacher", "ine", "teacher", "sgd:Sgd", compared=False),
    MethodInfo("ine", "INE", "ine", "ine", "ine:Ine", "sgd_teacher", ("sgd",), has_variants=True),
    MethodInfo("swa", "SWA", "ine", "teacher", "swa:Swa", baselines=("sgd",)),
    MethodInfo("ine_plus", "INE+", "ine", "ine_plus", "ine:Ine", "swa", ("swa",), has_variants=True),
    MethodInfo("fge", "FGE", "ine", "fge", "fge:Fge", "sgd_teacher", ("sgd",)),
    MethodInfo("ine_plus_plus", "INE++", "ine", teacher="ine_plus", baselines=("fge",), has_variants=True),
    MethodInfo("deep_ensemble", "Deep ensemble", "ine", teacher="sgd"),
    MethodInfo("dense", "No regularisation", "ste", "ste", "ste:Ste"),
    MethodInfo("dropout", "Dropout", "ste", "ste", "ste:Ste"),
    MethodInfo("ste_dropout", "STE (dropout)", "ste", "ste", "ste:Ste", baselines=("dropout",)),
    MethodInfo("ste_dropconnect", "STE (dropconnect)", "ste", "ste", "ste:Ste", baselines=("dropout",)),
    MethodInfo("l2", "L²", "transfer", "transfer", "transfer:L2"),
    MethodInfo("l2_swa", "L² + SWA", "transfer", "transfer", "transfer:L2Swa", baselines=("l2",)),
    MethodInfo("l2sp", "L²-SP", "transfer", "transfer", "transfer:L2Sp", baselines=("l2",)),
    MethodInfo("l2sp_teacher", "L²-SP teacher", "transfer", "transfer", "transfer:L2Sp", compared=False),
    MethodInfo(
        "ine_l2sp", "INE (L²-SP)", "transfer", "ine_l2sp", "ine_l2sp:IneL2Sp", "l2sp_teacher", ("l2", "l2sp"), True
    ),
)
METHODS = {method.id: method for method in _ALL}  # in the order of the tables' rows

PLAIN = "plain"


def run_name(dataset: str, model: str, method: str, variant: str, seed: int) -> str:
    """A run's folder under runs/, as dvc.yaml spells it. `variant` is empty for the plain method."""
    arm = f"{method}-{variant or PLAIN}" if METHODS[method].has_variants else method
    return f"{dataset}/{model}/{arm}/seed{seed}"
