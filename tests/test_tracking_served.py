"""One real server, from `ensemblab ui`, as a browser and a rate-limited client find it."""

import http.client
import http.server
import re
import shutil
import subprocess
import threading
from itertools import count, product, takewhile
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from ensemblab.report.build import build_report
from ensemblab.study import Study
from ensemblab.tracking.store import open_store
from ensemblab.tracking.sync import sync
from mirrored import INE, by_name, made_up, sweep, with_store
from studies import environment
from synthetic import results_frame

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
PLUS = "toy/cnn/ine_plus-plain/seed1"
HOST = "127.0.0.2"  # loopback, but to MLflow as foreign as any other machine's address
OFFLINE = ["--disable-background-networking", f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """It has been moved since its report was logged."""
    folder = tmp_path_factory.mktemp("served")
    study, plan = made_up(folder / "at first", skip=["fge"])
    build_report(with_store(study), plan)
    sweep(study, folder, {1: 1, 4: 2})
    study = Study.at(study.root.rename(folder / "what? 50%20"))
    return study, results_frame(study, plan)


@pytest.fixture(scope="module")
def links(study):
    """What `ui` prints, by title."""
    command = ["ensemblab", "ui", "--host", HOST, "--port", "0"]
    with subprocess.Popen(command, cwd=study[0].root, env=environment(), stdout=subprocess.PIPE, text=True) as ui:
        try:
            lines = takewhile(lambda line: "Ctrl-C" not in line, ui.stdout)
            yield {line.rpartition(" ")[0].strip(": "): line.split()[-1] for line in lines}
        finally:
            ui.terminate()


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture
def page(browser):
    """Of a browser that has never seen MLflow."""
    with browser.new_context(viewport={"width": 1366, "height": 900}) as context:
        context.set_default_timeout(60_000)
        yield context.new_page()


def cell(page, name, column):
    """In the table's row for the run or group `name`."""
    row = page.locator(".ag-pinned-left-cols-container .ag-row").filter(has_text=name).get_attribute("row-index")
    return page.locator(f".ag-row[row-index='{row}'] [col-id='{column}']")


def names(page):
    return page.locator(".ag-pinned-left-cols-container a")


def is_whole(locator):
    return locator.evaluate_all("all => all.length && all.every(name => name.scrollWidth <= name.clientWidth)")


def test_the_views_survive_back_and_a_reload_and_a_run_opens_in_training_mode(study, links, page):
    accuracy = study[1].set_index("run").accuracy
    page.goto(links[""])
    expect(names(page)).to_have_count(len(accuracy) + 3)
    teachers = {f"toy/cnn/sgd_teacher/seed{seed}" for seed in "12"}
    assert set(names(page).all_inner_texts()) == {*accuracy.index, "report", *teachers}
    assert is_whole(names(page))
    page.get_by_role("link", name=PLUS).click()
    expect(page.get_by_text("had after epoch 8. That run trained on")).to_be_visible()
    expect(
        page.get_by_role("link", name="Training runs").or_(page.get_by_role("link", name="Runs", exact=True)).first
    ).to_be_visible()
    expect(page.get_by_role("link", name="Judges")).to_have_count(0)
    page.go_back()
    assert float(cell(page, INE, "metrics.`test_accuracy`").inner_text()) == pytest.approx(accuracy[INE])
    expect(cell(page, INE, "tags.`dataset`")).to_be_in_viewport()

    page.goto(links["Accuracy by method"])
    expect(page.get_by_text("Group by: group")).to_be_visible()
    mean = cell(page, "toy/cnn/ine-plain", "metrics.`test_accuracy`").inner_text().split()[0]
    assert float(mean) == pytest.approx(accuracy[[INE, "toy/cnn/ine-plain/seed2"]].mean(), abs=1e-3)

    page.goto(links["KL curves"])
    runs = by_name(open_store(study[0]))
    colours = {tuple(bytes.fromhex(runs[INE[:-1] + seed].data.tags["mlflow.runColor"][1:])) for seed in "12"}
    assert len(colours) == 2
    for then in (page.reload, lambda: None):
        for name, colour in product(("kl_teacher_student", "kl_between_students"), colours):
            chart = page.get_by_test_id("experiment-view-compare-runs-card").filter(has_text=name)
            line = chart.locator(f"path.js-line[style*='rgb{colour}']").first
            expect(line).to_have_attribute("d", re.compile(r"M.+L.+"))
        expect(names(page)).to_have_count(4)
        assert is_whole(names(page))
        then()


def follow(page, link):
    """In the same tab, because a new one takes seconds to load."""
    page.goto(link.evaluate("link => link.href"))


def test_a_sweep_leads_to_its_plot_its_points_by_rank_and_their_runs(links, page):
    page.goto(links["Sweep ine.heads"])
    expect(page.get_by_text("ensemblab set ine.heads=1 && dvc repro")).to_be_visible()
    follow(page, page.get_by_role("link", name="plot.png"))
    expect(page.get_by_role("img", name="plot.png")).to_have_js_property("naturalWidth", 40)
    page.go_back()
    follow(page, page.get_by_role("link", name="Compare the points"))
    expect(cell(page, f"{INE} (ine.heads=1)", "params.`ine.heads`")).to_have_text("1")
    shown = names(page).all_inner_texts()
    assert shown[:3] == ["sweep ine.heads", "ine.heads=1", "ine.heads=4"]
    assert not [name for name in shown if "sgd" in name or "swa" in name]


def test_the_reports_links_work_inside_mlflows_frame(study, links, page):
    page.goto(links["Report"])
    frame = page.frame_locator("iframe.mlflow-html-iframe")
    frame.locator("nav").get_by_role("link", name="Files").click()
    expect(frame.locator("#files h2")).to_be_in_viewport()
    frame.get_by_role("link", name="summary.json").click()
    file = frame.get_by_role("dialog").locator("input").input_value()
    frame.get_by_role("button", name="Close").click()

    (difference := frame.locator(".difference").filter(has_text="INE vs SGD").locator(".number")).click()
    expect(frame.locator("aside:visible")).to_contain_text(f"runs/{INE}")
    with page.context.expect_page() as opened:
        difference.click(modifiers=["ControlOrMeta"])
    for arm, seed in product(("ine-plain", "sgd"), "12"):
        expect(opened.value.get_by_text(f"toy/cnn/{arm}/seed{seed}", exact=True).first).to_be_attached()
    (page := page.context.new_page()).goto(file)
    expect(page.locator(".mlflow-ShowArtifactPage")).to_contain_text('"accuracy"')


def test_sync_outlasts_a_rate_limit(links, tmp_path, monkeypatch):
    calls = count()

    class Limiter(http.server.BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply = 429, b"{}"
            if next(calls) % 10:
                server = http.client.HTTPConnection(urlsplit(links[""]).netloc)
                server.request(self.command, self.path, body, {"Content-Type": self.headers.get("Content-Type", "")})
                with server.getresponse() as response:
                    status, reply = response.status, response.read()
                server.close()
            self.send_response(status)
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_POST = do_PUT = answer

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Limiter) as limiter:
        threading.Thread(target=limiter.serve_forever, daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{limiter.server_port}")
        try:
            study, plan = made_up(tmp_path, seeds=[1], skip=["fge", "swa"])
            store = open_store(study)
            sync(study, store)
            assert set(by_name(store)) == {"report", *(job.name for job in plan.jobs)}
            assert sync(study, store) == 0
        finally:
            limiter.shutdown()
    assert next(calls) > 30
