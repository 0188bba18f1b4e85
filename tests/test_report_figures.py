"""Figures stay legible, and show the model that the report recommends."""

from itertools import combinations

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

from ensemblab.analysis.findings import analyse
from ensemblab.report.build import contents_of
from ensemblab.report.figures.canvas import Line, Panel, fitted, house_style, plot
from ensemblab.report.figures.points import frontier, log_axis
from ensemblab.report.wording import with_prefix
from synthetic import finished_study, params


def ticks(axes):
    low, high = axes.get_xlim()
    return [label for label in axes.get_xticklabels() if low <= label.get_position()[0] <= high]


@pytest.mark.parametrize("epochs", [[10], [9, 10], [1, 2, 3]])
def test_epoch_ticks_are_whole_numbers(epochs):
    [axes] = plot([Panel("", "", "", [Line("", {epoch: [1] for epoch in epochs}, "black")])]).figure.axes
    assert [label.get_position()[0] for label in ticks(axes)] == epochs


def test_no_text_overlaps_another_or_leaves_its_panel():
    spans = [(9.7e11, 9.9e11), (1.04e6, 1.04e6), (3e5, 2e15), (1, 9)]
    panels = [
        Panel(
            "Wide Model Names Wrap " * 9,
            "FLOPs",
            "Validation balanced accuracy (%)",
            [Line(f"STE (dropconnect), m={n}", {x: [n * 1234.5] for x in span}, "black") for n in range(count)],
            log_axis(span, with_prefix),
        )
        for span, count in zip(spans, (1, 2, 9, 3), strict=True)
    ]
    with house_style():
        figure = plot(panels).figure
        FigureCanvasAgg(figure).draw()
        for axes in figure.axes:
            boxes = [each.get_window_extent() for each in (*ticks(axes), axes.xaxis.label, axes.get_legend())]
            assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
        for index, box in enumerate(
            axes.get_tightbbox().transformed(figure.transFigure.inverted()) for axes in figure.axes
        ):
            assert index % 2 / 2 <= box.x0 < box.x1 <= (index % 2 + 1) / 2
            assert (1 - index // 2) / 2 <= box.y0 < box.y1 <= (2 - index // 2) / 2


def test_a_label_that_the_font_lacks_stays_legible():
    assert fitted("é青", 40) == "é[U+9752]"


def test_the_frontier_has_what_nothing_as_cheap_equals():
    assert frontier([(4, 83), (1, 80), (1, 81), (2, 81), (3, 82), (30, 82)]) == [(1, 81), (3, 82), (4, 83)]


@pytest.mark.parametrize(("winner", "place"), [("ine_l2sp", "open"), ("l2", "file")])
def test_the_page_shows_activation_maps_only_of_the_recommended_run(tmp_path, winner, place):
    transfer = {"datasets": ["toy"], "models": ["cnn"], "variants": {"m4": {"heads": 4}}}
    raw = params(ine={}, skip=["l2_swa", "l2sp"], transfer=transfer)
    findings = analyse(
        *finished_study(tmp_path, raw, images=60, skill={winner: 1, "ine_l2sp": 1 if place == "open" else -1})
    )
    lists = ((where, items) for section, where, items in contents_of(findings) if section == "Mistakes")
    [(where, chart)] = [(where, item) for where, items in lists for item in items if item.name.startswith("maps")]
    assert (where, findings.choices[0].run in chart.caption) == (place, place == "open")


def test_flops_are_shown_to_three_digits():
    assert list(map(with_prefix, (12, 1250, 999_700, 4.2e17))) == ["12.0", "1.25 k", "1.00 M", "420 P"]
