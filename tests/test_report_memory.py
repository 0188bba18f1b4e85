"""Many classes: logits are read in blocks, and nothing has a row and a column for each class."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

from ensemblab.analysis import metrics
from ensemblab.analysis.findings import analyse
from ensemblab.errors import UserError
from ensemblab.report.figures.images import error_charts
from synthetic import finished_study, params, results_frame, rewrite


@pytest.mark.parametrize("validation", [0.1, 0.0])
def test_blocks_give_the_results_of_whole_arrays(tmp_path, monkeypatch, validation):
    finished = finished_study(tmp_path, params(datasets={"toy": {"source": "svhn", "validation": validation}}))
    whole = results_frame(*finished)
    monkeypatch.setattr(metrics, "BLOCK", 3 * 70)
    pd.testing.assert_frame_equal(results_frame(*finished), whole, rtol=1e-9)
    rewrite(finished[0], "toy/cnn/sgd/seed1", {"test_logits": np.float32([[0, 0, 0]] * 199 + [[0, np.inf, 0]])})
    with pytest.raises(UserError, match="test_logits is not finite"):
        results_frame(*finished)


def test_neither_the_analysis_nor_the_confusion_figure_holds_the_square_of_the_classes(tmp_path, monkeypatch):
    classes = 2000
    raw = params(seeds=[1, 2], skip=["ine", "swa", "fge"])
    study, plan = finished_study(tmp_path, raw, [f"class {index}" for index in range(classes)], images=classes)
    monkeypatch.setattr(metrics, "BLOCK", 50 * classes)
    tracemalloc.start()
    try:
        chart = next(error_charts(analyse(study, plan)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * classes**2  # one run's logits
    assert "40 of the 2,000 classes" in chart.caption
    assert chart.sheet.figure.axes[0].images[0].get_array().shape == (40, 40)
