"""Plain training: everyone's baseline, and on a shorter budget the teacher of INE and FGE."""

from ensemblab.training.method import Method


class Plain(Method):
    id = "plain"
    label = "Plain training"


class Sgd(Method):
    """The INE paper's name for it."""

    id = "sgd"
    label = "SGD"
