"""Names under cross-validation. Each fold is planned as a model of its own, MODEL.foldN.

So whatever stays within one model (a teacher, tuning, an ensemble of seeds) stays within one fold.
"""

MARK = ".fold"  # no name in params.yaml has a dot


def fold_models(model: str, folds: int | None) -> list[str]:
    return [f"{model}{MARK}{fold}" for fold in range(1, folds + 1)] if folds else [model]


def whole_model(model: str) -> str:
    """Its name in params.yaml."""
    return model.partition(MARK)[0]


def fold_of(model: str) -> int | None:
    number = model.partition(MARK)[2]
    return int(number) if number else None
