"""The report's page and DVC's plots page, in a real browser without a network."""

import shutil

import pytest
import vl_convert
from playwright.sync_api import expect, sync_playwright

from ensemblab.report.build import build_report
from studies import REPOSITORY, run
from synthetic import finished_study, params

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
LAPTOP, PHONE = {"width": 1366, "height": 650}, {"width": 360, "height": 640}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    raw = params(
        title="Does any of this beat ordinary fine-tuning on my photos?",
        trial={"epochs": 10, "images": 999},
        datasets={"photos": {"source": "fashion-sample"}},
        ine={},
        transfer={"datasets": ["photos"], "models": ["cnn"]},
    )
    study, plan = finished_study(tmp_path_factory.mktemp("study"), raw, skill={"l2_swa": 0.3, "l2sp": -1.5})
    build_report(study, plan)
    return study


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=offline)


def opened(browser, study, screen):
    page = browser.new_page(viewport=screen)
    page.goto((study.reports / "index.html").as_uri())
    return page


@pytest.mark.parametrize("screen", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_the_first_screen_has_the_answer_and_the_export_command(browser, study, screen):
    page = opened(browser, study, screen)
    for shown in (".scope", ".headline", "#answer > .caption", "pre"):
        expect(page.locator(shown)).to_be_in_viewport(ratio=1)
    expect(page.locator(".advice")).to_contain_text("ordinary fine-tuning")
    expect(page.locator("pre")).to_contain_text("ensemblab export photos/cnn/l2_swa/seed")


@pytest.mark.parametrize("screen", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_verdicts_are_seen_without_scrolling_sideways(browser, study, screen):
    page = opened(browser, study, screen)
    edges = page.locator(".judges td").evaluate_all("cells => cells.map(cell => cell.getBoundingClientRect().right)")
    assert 0 < max(edges) <= screen["width"]
    assert page.evaluate("document.documentElement.scrollWidth") <= screen["width"]
    expect(page.locator("[data-title=Verdict]").first).to_be_visible()


def test_a_difference_leads_to_both_arms_runs_and_a_file_name_to_its_file(browser, study):
    page = opened(browser, study, LAPTOP)
    link = page.locator("[data-title=Difference] a").first
    link.click()
    expect(page.locator(":target")).to_be_in_viewport(ratio=1)
    runs = {f"photos/cnn/{arm}/seed{seed}" for arm in ("l2_swa", "l2") for seed in (1, 2, 3)}
    assert set(page.locator(":target code").all_inner_texts()) == set(link.get_attribute("data-runs").split()) == runs
    page.locator("figure").first.get_by_role("link", name=".png").click()
    page.wait_for_url((study.reports / "figures" / "forest.png").as_uri())


def test_dvcs_plots_page_draws_the_curves_at_whole_epochs(browser, study, tmp_path):
    shutil.copytree(study.reports / "curves", tmp_path / "reports" / "curves")
    plots = (REPOSITORY / "dvc.yaml").read_text(encoding="utf-8").partition("\nplots:")
    (tmp_path / "dvc.yaml").write_text("".join(plots[1:]), encoding="utf-8")
    for command in (["init", "--no-scm"], ["plots", "show"]):
        run(study.at(tmp_path), "dvc", *command)
    # The page asks a CDN for Vega, Vega-Lite and Vega-Embed. This one script is all three.
    bundle = vl_convert.javascript_bundle(vl_version="5.8")
    page = browser.new_page(viewport=LAPTOP)
    page.route("https://**/*", lambda route: route.fulfill(body=bundle if "vega-embed" in route.request.url else ""))
    page.goto((tmp_path / "dvc_plots" / "index.html").as_uri())
    expect(page.locator(".vega-embed .marks")).to_have_count(2, timeout=60_000)
    drawn = page.locator(".vega-embed").filter(has_text="KL divergence")
    expect(drawn.locator(".mark-line path")).to_have_count(2)
    ticks = drawn.locator("[aria-label^=X-axis] .role-axis-label text").all_text_contents()
    assert [tick for tick in ticks if tick] == ["9", "10"]
