"""The report, in a real browser."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from ensemblab.report.build import build_report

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
