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
from ensemblab.tracking.store import open_store
from ensemblab.tracking.sync import sync
from mirrored import INE, by_name, made_up, sweep, with_store
from studies import environment
from synthetic import results_frame

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
HOST = "127.0.0.2"  # loopback, but to MLflow as foreign as any other machine's address
OFFLINE = ["--disable-background-networking", f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    study, plan = made_up(folder / "what? 50%20", skip=["fge", "swa"])
    build_report(with_store(study), plan)
    sweep(study, folder, {1: 1, 4: 2}, skip=["fge", "swa"])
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
def page():
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
        context = browser.new_context(viewport={"width": 1366, "height": 900})
        context.set_default_timeout(120_000)
        yield context.new_page()
        browser.close()


def cell(page, name, column):
    """In the table's row for the run or group `name`."""
    row = page.locator(".ag-pinned-left-cols-container .ag-row").filter(has_text=name).get_attribute("row-index")
    return page.locator(f".ag-row[row-index='{row}'] [col-id='{column}']")


def test_the_printed_links_open_on_the_current_runs_their_accuracy_and_the_kl_curves(study, links, page):
    accuracy = study[1].set_index("run").accuracy
    page.goto(links[""])
    names = page.locator(".ag-pinned-left-cols-container a")
    expect(names).to_have_count(8)
    assert set(names.all_inner_texts()) == {*accuracy.index, "report", *(f"toy/cnn/sgd_teacher/seed{n}" for n in "12")}
    assert names.evaluate_all("names => names.every(name => name.scrollWidth <= name.clientWidth)")
    assert float(cell(page, INE, "metrics.`test_accuracy`").inner_text()) == pytest.approx(accuracy[INE])
    expect(cell(page, INE, "tags.`dataset`")).to_be_in_viewport()

    page.goto(links["Accuracy by method"])
    expect(page.get_by_text("Group by: group")).to_be_visible()
    expect(names).to_have_count(3)
    mean = cell(page, "toy/cnn/ine-plain", "metrics.`test_accuracy`").inner_text().split()[0]
    assert float(mean) == pytest.approx(accuracy[[INE, "toy/cnn/ine-plain/seed2"]].mean(), abs=1e-3)

    page.goto(links["KL curves"])
    runs = by_name(open_store(study[0]))
    colours = {tuple(bytes.fromhex(runs[INE[:-1] + seed].data.tags["mlflow.runColor"][1:])) for seed in "12"}
    assert len(colours) == 2
    for name, colour in product(("kl_teacher_student", "kl_between_students"), colours):
        chart = page.get_by_test_id("experiment-view-compare-runs-card").filter(has_text=name)
        line = chart.locator(f"path.js-line[style*='rgb{colour}']").first
        expect(line).to_have_attribute("d", re.compile(r"M.+L.+"))


def new_tab(page, link):
    with page.context.expect_page() as opened:
        link.click(modifiers=["ControlOrMeta"])
    return opened.value


def follow(page, name):
    """In the same tab, because a new one takes seconds to load."""
    page.goto(page.get_by_role("link", name=name).evaluate("link => link.href"))


def test_the_reports_links_work_inside_mlflows_frame(study, links, page):
    page.goto(links["Report"])
    frame = page.frame_locator("iframe.mlflow-html-iframe")
    frame.locator("nav").get_by_role("link", name="Runs").click()
    expect(frame.locator("#runs h2")).to_be_in_viewport()

    dialog, table = frame.get_by_role("dialog"), (study[0].reports / "tables" / "accuracy.tex").read_text()
    frame.get_by_role("link", name="tables/accuracy.tex").click()
    assert dialog.locator("pre").text_content() == table
    with new_tab(page, dialog.get_by_role("link")) as tab:
        expect(tab.get_by_text("/artifacts/tables/accuracy.tex")).to_be_attached()
    dialog.get_by_role("button").click()
    frame.locator("a:text('figures/')").first.click()
    expect(dialog.get_by_role("img")).not_to_have_js_property("naturalWidth", 0)
    dialog.get_by_role("button").click()

    both = [f"toy/cnn/{arm}/seed{seed}" for arm in ("ine-plain", "sgd") for seed in (1, 2)]
    difference = frame.locator(f"table a[data-runs='{' '.join(both)}']").first
    difference.click()
    expect(dialog.locator("td a")).to_have_text(both)
    with new_tab(page, dialog.get_by_role("link", name="open it in MLflow")) as tab:
        for name in both:
            expect(tab.get_by_text(name, exact=True).first).to_be_attached()


def test_a_student_leads_to_its_teacher_and_a_sweep_to_its_winner(study, links, page):
    runs, base = by_name(open_store(study[0])), links[""].partition("?")[0]
    page.goto(f"{base}/{runs[INE].info.run_id}")
    follow(page, "toy/cnn/sgd_teacher/seed1")
    expect(page.get_by_role("heading", name="toy/cnn/sgd_teacher/seed1")).to_be_visible()
    page.goto(f"{base}/{runs['sweep ine.heads'].info.run_id}")
    expect(page.get_by_text("dvc exp apply heads-1-abcd")).to_be_visible()
    follow(page, "All the runs")
    expect(cell(page, f"{INE} (ine.heads=1)", "params.`ine.heads`")).to_have_text("1")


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
            store = open_store(study, answer=120)
            sync(study, store)
            assert set(by_name(store)) == {"report", *(job.name for job in plan.jobs)}
            assert sync(study, store) == 0
        finally:
            limiter.shutdown()
    assert next(calls) > 30
