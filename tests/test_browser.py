"""The dashboard and the report, in a real browser."""

import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from ensemblab.report.build import build_report
from studies import environment

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@pytest.fixture
def page():
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
        page = browser.new_page(viewport={"width": 1500, "height": 1100})
        page.set_default_timeout(120_000)
        yield page
        browser.close()


def test_the_printed_link_lands_on_the_studys_runs_and_the_kl_curves_are_charted(copied, page):
    study, _ = copied
    command = ["ensemblab", "ui", "--port", "0"]
    with subprocess.Popen(command, cwd=study.root, env=environment(), stdout=subprocess.PIPE, text=True) as ui:
        try:
            link = ui.stdout.readline().strip()
            assert link.startswith("http://127.0.0.1:")
            page.goto(link)
            page.get_by_role("link", name="toy/tuned/ine_l2sp-plain/seed1").click()
            page.get_by_role("tab", name="Model metrics").click()
            page.get_by_placeholder("Search metric charts").fill("kl_")
            for name in ("kl_teacher_student", "kl_between_students"):
                chart = page.get_by_test_id("experiment-view-compare-runs-card").filter(has_text=name)
                expect(chart.locator("path.js-line").first).to_have_attribute("d", re.compile(r"M.+L.+"))
        finally:
            ui.terminate()


def test_the_report_shows_every_picture_and_loads_nothing_else(copied, page, tmp_path):
    study, plan = copied
    build_report(study, plan)
    alone, requested = shutil.copy(study.reports / "index.html", tmp_path / "alone.html"), []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(alone.as_uri())
    expect(page.get_by_role("table").first).to_contain_text("INE+")
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) >= len(list((study.reports / "figures").glob("*.png"))) > 0
    assert min(widths) > 0
    assert [url for url in requested if not url.startswith("data:")] == [alone.as_uri()]
