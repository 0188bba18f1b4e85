"""The whole report, built from made-up runs."""

import csv
import html
import json
import re
import shlex
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pandas as pd
import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from ensemblab.analysis.findings import analyse
from ensemblab.cli.app import app
from ensemblab.errors import UserError
from ensemblab.report.build import build_report
from ensemblab.report.tables.formats import as_markdown
from ensemblab.report.tables.published import published_tables
from ensemblab.runs.folder import read_run
from synthetic import finished_study, params, results_frame, rewrite

AWKWARD = r"a_b 5% & <i>|$x^$ \no #1 {*[~`"
CLASSES = ["=1+1", "[$\\oops$]", "<script>café 猫", "-2"]
GRID = {"datasets": ["toy"], "models": ["cnn"]}
EVERYTHING = params(
    title=AWKWARD,
    trial={"epochs": 10, "images": 999},
    datasets={"toy": {"source": "fashion-sample", "label": AWKWARD}},
    models={"cnn": {"arch": "small-cnn", "label": "=α ± δ²"}, "lenet": {"arch": "small-lenet"}},
    ine={**GRID, "variants": {"m1": {"heads": 1, "label": "M = 1"}}},
    ste={"datasets": ["toy"], "models": ["lenet"]},
    transfer=GRID,
)


class Page(HTMLParser):
    """A page's tags with their attributes, and the text of each cell and heading."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.cells, self.inside = [], [], False
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        if tag in ("td", "th", "h1"):
            self.cells.append("")
            self.inside = True

    def handle_endtag(self, tag):
        self.inside &= tag not in ("td", "th", "h1")

    def handle_data(self, data):
        if self.inside:
            self.cells[-1] += data


def text(study, name):
    return (study.reports / name).read_text(encoding="utf-8-sig")


def contents(study):
    return {str(p.relative_to(study.reports)): p.read_bytes() for p in study.reports.rglob("*") if p.is_file()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    study, plan = finished_study(tmp_path_factory.mktemp("study"), EVERYTHING, CLASSES, skill={"swa": 2, "l2sp": -2.5})
    build_report(study, plan)
    return study, plan


@pytest.fixture(scope="module")
def study(finished):
    return finished[0]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """One seed of two STE arms, without validation data."""
    raw = params(
        seeds=[1],
        skip=["dense", "ste_dropconnect"],
        datasets={"toy": {"source": "svhn", "validation": 0.0}},
        ine={},
        ste={"datasets": ["toy"], "models": ["lenet"], "restore_best": False},
    )
    study, plan = finished_study(tmp_path_factory.mktemp("small"), raw)
    build_report(study, plan)
    return study, plan, raw


def test_a_study_of_all_families_gets_every_table_and_figure_in_every_format(study, finished):
    tables = "accuracy ste transfer time ste_time transfer_time parameters calibration diversity differences "
    tables += "differences_nll export balanced_accuracy recall.toy.cnn recall.toy.lenet summary abstaining"
    figures = "training ste_training transfer_training kl heads switch ste_activations maps.toy.cnn forest "
    figures += "reliability confusion.toy"
    assert set(contents(study)) == {
        *("index.html", "runs.csv", "comparisons.csv", "tuning.csv", "summary.json", "looks.json"),
        *("best.json", "predictions.csv", "labels.html"),
        *("curves/accuracy.csv", "curves/kl.csv", "curves/template.json"),
        *(f"tables/{name}.{kind}" for name in tables.split() for kind in ("md", "tex", "tabular.tex", "csv")),
        *(f"metrics/{arm.name}.json" for arm in analyse(*finished).arms),
        *(f"figures/{name}.{kind}" for name in figures.split() for kind in ("png", "pdf")),
    }


def test_runs_csv_keeps_every_bit(finished):
    saved, frame = list(csv.DictReader(text(finished[0], "runs.csv").splitlines())), results_frame(*finished)
    for metric in ("accuracy", "nll", "ece"):
        assert [float(row[metric]) for row in saved] == frame[metric].tolist()
    assert [row["seed"] for row in saved[:3]] == ["1", "2", "3"]


def test_summary_and_accuracy_table_are_pandas_means_of_runs_csv(study):
    runs = pd.read_csv(study.reports / "runs.csv").query("method == 'ine' and variant == 'm1'")
    mean, sd = runs.accuracy.mean(), runs.accuracy.std()
    assert json.loads(text(study, "summary.json"))["toy"]["cnn"]["ine-m1"] == pytest.approx(
        {"accuracy": mean, "accuracy_sd": sd, "nll": runs.nll.mean(), "val_accuracy": runs.val_accuracy.mean(), "n": 3}
    )
    row = pd.read_csv(study.reports / "tables/accuracy.csv").set_index("Method").loc["INE, M = 1"]
    assert row.iloc[1:4].tolist() == pytest.approx([mean, sd, 3])
    assert re.search(rf"INE, M = 1 +\| +{mean:.2f} ± {sd:.2f}", text(study, "tables/accuracy.md"))


def test_curves_are_means_over_seeds_at_epochs_of_the_whole_budget(study):
    curve = pd.read_csv(study.reports / "curves/kl.csv").query("series == 'toy/cnn/ine teacher to heads'")
    histories = [read_run(study.run(f"toy/cnn/ine-plain/seed{seed}")).history() for seed in (1, 2, 3)]
    assert curve.epoch.tolist() == [9, 10]
    assert curve.kl.iloc[-1] == pytest.approx(sum(history[-1]["kl_teacher_student"] for history in histories) / 3)


def test_only_the_best_method_is_bold(study):
    assert re.findall(r"^\| (.*?) +\| +\*\*", text(study, "tables/accuracy.md"), re.MULTILINE) == ["SWA"]
    assert re.findall(r"^(.*) & \\textbf", text(study, "tables/accuracy.tex"), re.MULTILINE) == ["SWA"]


def test_the_time_table_gives_the_overhead_over_sgd(study):
    assert re.search(r"\| INE\+ +\| +12.0 ± 0.0 \(\+20.0%\)", text(study, "tables/time.md"))


def test_the_page_opens_with_the_planted_effects(study):
    opening = text(study, "index.html").split("<table")[0]
    for claim in ("SWA beats SGD", "L²-SP loses to ordinary fine-tuning (L²)", "toy/cnn/swa/"):
        assert claim in opening


def test_every_table_in_every_format_says_that_it_is_a_trial(study):
    for path in (study.reports / "tables").iterdir():
        assert "Trial run" in path.read_text(encoding="utf-8"), path.name
    assert text(study, "index.html").count("Trial run") == 1


def test_every_table_of_verdicts_says_that_the_study_was_not_tuned(study):
    saying = {name.split(".")[0] for name, content in contents(study).items() if b"ran no tuning" in content}
    assert saying == {"index", "tables/differences", "tables/differences_nll"}


def test_the_page_needs_nothing_else_and_its_cells_lead_to_their_runs(study):
    page = Page(text(study, "index.html"))
    assert all(attributes["src"].startswith("data:") for _, attributes in page.tags if "src" in attributes)
    targets = {f"#{attributes['id']}" for _, attributes in page.tags if "id" in attributes}
    links = {attributes["href"] for tag, attributes in page.tags if tag == "a"}
    assert {link for link in links if link.startswith("#")} <= targets
    shown = {name for name in contents(study) if not name.startswith(("curves", "metrics", "index", "looks"))}
    assert {link for link in links if not link.startswith("#")} == shown
    named = set(re.findall(r"runs/[\w/.-]*\w", text(study, "index.html")))
    assert len(named) > 30
    assert all((study.root / name / "run.json").exists() for name in named)


def test_the_page_has_each_paper_once_and_no_row_or_column_of_dashes(study):
    page = text(study, "index.html")
    assert [page.count(paper) for paper in ("Garipov", "Lakshminarayanan", "Srivastava")] == [1, 1, 1]
    for path in study.reports.glob("tables/*.csv"):
        assert pd.read_csv(path).filter(regex="(?<! sd)$").notna().any().all(), path.name


def test_a_users_text_stays_text_in_html_markdown_and_spreadsheets(study):
    page = Page(text(study, "index.html"))
    assert {AWKWARD, f"=α ± δ² on {AWKWARD}"} <= set(page.cells)
    assert not {"script", "i"} & {tag for tag, _ in page.tags}
    render = MarkdownIt("commonmark").enable("table").render
    assert set(CLASSES) <= set(Page(render(text(study, "tables/recall.toy.cnn.md"))).cells)
    assert f"{AWKWARD} / =α ± δ²" in Page(render(text(study, "tables/accuracy.md"))).cells
    names = pd.read_csv(study.reports / "tables/recall.toy.cnn.csv").Class.tolist()
    assert names == ["'=1+1", CLASSES[1], CLASSES[2], "'-2"]


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
def test_every_table_compiles_and_shows_a_users_text(study, tmp_path):
    bare = sorted(study.reports.glob("tables/*.tabular.tex"))
    floats = sorted(set(study.reports.glob("tables/*.tex")) - set(bare))
    assert len(bare) == len(floats) > 10
    for path in floats:
        assert len(re.search(r"\\caption\{(.*)\}", path.read_text(encoding="ascii"))[1]) < 100 or "recall" in path.name
    assert not any(re.search(r"caption|begin\{table\}|resizebox", path.read_text(encoding="ascii")) for path in bare)
    shutil.copytree(study.reports / "tables", tmp_path / "tables")
    inputs = [rf"\input{{tables/{path.name}}}" for path in floats]
    inputs += [rf"\noindent\resizebox{{\linewidth}}{{2in}}{{\input{{tables/{path.name}}}}}" for path in bare]
    tables = "\\clearpage\n".join(inputs)
    preamble = "\\documentclass{article}\\usepackage{booktabs,graphicx}\\begin{document}\n"
    (tmp_path / "all.tex").write_text(f"{preamble}{tables}\\end{{document}}")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "all.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0, done.stdout[-2000:]
    assert "Overfull" not in done.stdout
    assert "Float too large" not in done.stdout
    shown = subprocess.check_output(["pdftotext", "all.pdf", "-"], cwd=tmp_path, text=True)
    for piece in ("5% &", "<i>|$x", "\\no #1", "[$\\oops$]", "=1+1", "[U+732B]"):
        assert piece in shown


def test_the_same_runs_give_the_same_bytes_elsewhere_without_torch_or_mlflow(small, tmp_path):
    study, plan, _ = small
    shutil.copytree(study.root, tmp_path, dirs_exist_ok=True)
    for stray in ("tables/old.md", "sweeps/kept.csv"):
        (tmp_path / "reports" / stray).parent.mkdir(exist_ok=True)
        (tmp_path / "reports" / stray).write_text("stray")
    script = (
        "import sys, pathlib; sys.modules['torch'] = sys.modules['mlflow'] = None\n"
        "from ensemblab.report.build import Plan, Study, build_report\n"
        "build_report(Study.at(pathlib.Path()), Plan.model_validate_json(sys.stdin.read()))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, input=plan.model_dump_json(), text=True, check=True)
    assert contents(study.at(tmp_path)) == {**contents(study), "sweeps/kept.csv": b"stray"}
    assert not any(b"CreationDate" in content for content in contents(study).values())


def test_a_sweep_points_tables_figures_and_page_say_which_point_they_are(small, tmp_path, monkeypatch):
    shutil.copytree(small[0].root, tmp_path, dirs_exist_ok=True)
    study = small[0].at(tmp_path)
    monkeypatch.setenv("DVC_EXP_NAME", "heads-4-0a1b2c3d")
    build_report(study, small[1])
    named = {name for name, content in contents(study).items() if b"experiment heads-4-0a1b2c3d." in content}
    assert named == {"index.html", *(name for name in contents(study) if name.startswith("tables/"))}
    assert all(content != contents(small[0])[name] for name, content in contents(study).items() if ".png" in name)
    assert b"experiment" not in contents(small[0])["tables/ste.md"]


def test_a_number_names_its_runs_for_mlflows_links(study):
    links = [
        attributes["data-runs"].split()
        for _, attributes in Page(text(study, "index.html")).tags
        if "data-runs" in attributes
    ]
    assert {run for runs in links for run in runs} == set(pd.read_csv(study.reports / "runs.csv").run)
    assert [f"toy/cnn/{arm}/seed{seed}" for seed in (1, 2, 3) for arm in ("fge", "sgd")] in links


def test_the_printed_export_command_runs(copied, monkeypatch):
    study, plan = copied
    monkeypatch.setattr("ensemblab.report.build.save", lambda *_: [])
    monkeypatch.chdir(study.root)
    build_report(study, plan)
    program, *arguments = shlex.split(html.unescape(re.search("<code>(.*)</code>", text(study, "index.html"))[1]))
    done = CliRunner().invoke(app, arguments)
    assert (program, done.exit_code) == ("ensemblab", 0), done.output
    assert json.loads((study.root / "model/model.json").read_bytes())["run"] == arguments[1]


def test_training_again_to_equal_logits_changes_neither_accuracy_tables_nor_summary(small, tmp_path):
    again, plan = finished_study(tmp_path, small[2], salt="again")
    build_report(again, plan)
    before, after = contents(small[0]), contents(again)
    changed = {name for name in before if before[name] != after[name]}
    assert changed == {
        "runs.csv",
        "looks.json",
        *(f"tables/ste_time.{kind}" for kind in ("md", "tex", "tabular.tex", "csv")),
    }


def test_one_seed_without_validation_data_gets_no_deviation_no_verdict_and_no_export(small):
    study = small[0]
    page = text(study, "index.html")
    assert "One seed is too few to say which method is better." in page
    assert "There is no validation data for SVHN" in page
    assert not re.search(r"\d ± \d", page)
    assert set(json.loads(text(study, "summary.json"))["toy"]["lenet"]["dropout"]) == {"accuracy", "nll", "n"}
    assert text(study, "curves/kl.csv") == "epoch,kl,series\n"


def test_a_papers_own_setting_is_shown_beside_its_figures_and_their_budgets(tmp_path):
    raw = params(
        seeds=[1, 2],
        skip=["swa", "fge", "dense", "ste_dropconnect"],
        datasets={"c100": {"source": "cifar100"}, "c10": {"source": "cifar10"}},
        models={"vgg": {"arch": "vgg16"}, "lenet": {"arch": "lenet5"}},
        ine={"datasets": ["c100"], "models": ["vgg"]},
        ste={"datasets": ["c10"], "models": ["lenet"]},
    )
    accuracy, time, ste = map(as_markdown, list(published_tables(analyse(*finished_study(tmp_path, raw))))[:3])
    assert re.search(r"\| SGD .*\| +10 \| +72.55 ± 0.10 \| +200 \|", accuracy)
    assert re.search(r"\| INE .*\(\+20.0%\) \| +10 \| +7,458 \(\+0.9%\)", time)
    assert re.search(r"\| STE \(dropout\) .*\| +10 \| +\+3.9 \| +256 \|", ste)


def test_a_refused_report_leaves_the_last_one_whole(small, tmp_path):
    shutil.copytree(small[0].root, tmp_path, dirs_exist_ok=True)
    study = small[0].at(tmp_path)
    rewrite(study, "toy/lenet/dropout/seed1", inputs={"data": "other"})
    with pytest.raises(UserError, match="toy/lenet/dropout/seed1: trained on other data"):
        build_report(study, small[1])
    assert contents(study) == contents(small[0])
