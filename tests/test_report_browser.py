"""The report's page and DVC's plots page, in a real browser without a network."""

import re
import shutil

import pytest
import vl_convert
from playwright.sync_api import expect, sync_playwright

from ensemblab.report.build import build_report
from studies import REPOSITORY, run
from synthetic import diverge, finished_study, params

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
LAPTOP, PHONE = {"width": 1366, "height": 650}, {"width": 390, "height": 660}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Two data sets, a winner, a loser and a diverged run."""
    raw = params(
        title="Does any of this beat ordinary fine-tuning on my photos?",
        datasets={"photos": {"source": "fashion-sample"}, "digits": {"source": "svhn"}},
        ine={},
        transfer={"datasets": ["photos", "digits"], "models": ["cnn"]},
    )
    study, plan = finished_study(tmp_path_factory.mktemp("study"), raw, skill={"l2_swa": 2, "l2sp": -1.5})
    diverge(study, plan, "digits/cnn/l2sp_teacher/seed2")
    build_report(study, plan)
    return study


@pytest.fixture(scope="module")
def page():
    with sync_playwright() as playwright:
        offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=offline).new_page()


def show(page, path, screen):
    page.set_viewport_size(screen)
    page.goto("about:blank")
    page.goto(path.as_uri())


@pytest.mark.parametrize("screen", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_the_first_screen_has_the_navigation_the_answer_and_the_export_command(page, study, screen):
    show(page, study.reports / "index.html", screen)
    for shown in ("nav", ".headline", "pre >> nth=0", *[".difference >> nth=-1"] * (screen is LAPTOP)):
        expect(page.locator(shown)).to_be_in_viewport(ratio=1)
    expect(page.locator(".headline")).to_contain_text("L² + SWA beats ordinary fine-tuning")
    expect(page.locator("pre").first).to_contain_text("ensemblab export photos/best model-photos")
    expect(page.locator("#answer")).to_contain_text("digits/cnn/l2sp_teacher diverged in 1 of 3 seeds")


@pytest.mark.parametrize("screen", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_no_number_is_cut_off_and_no_picture_is_shrunk(page, study, screen, tmp_path):
    show(page, shutil.copy(study.reports / "index.html", tmp_path / "alone.html"), screen)
    page.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= screen["width"]
    spilling = "all => all.filter(each => each.scrollWidth > each.clientWidth + 1).map(each => each.innerText)"
    assert page.locator("td, .difference > span").evaluate_all(spilling) == []
    scales = page.evaluate("[...document.images].map(image => image.width / image.naturalWidth)")
    assert min(scales) == pytest.approx(max(scales), rel=0.02) == pytest.approx(100 / 150, rel=0.02)


def test_a_number_leads_to_a_box_that_shows_it_and_the_runs_that_it_is_the_mean_of(page, study):
    show(page, study.reports / "index.html", LAPTOP)
    for link in (page.locator(".difference a").first, page.locator("[data-title^=Validation] a").first):
        link.click()
        box = page.locator(":target")
        expect(box).to_be_in_viewport(ratio=1)
        expect(link).to_be_in_viewport()
        heading, *lines = box.inner_text().replace("−", "-").splitlines()[-4:]
        mean = sum(float(line.split()[0]) for line in lines) / 3
        assert heading.endswith(link.inner_text())
        assert mean == pytest.approx(float(link.inner_text()), abs=0.01)
        assert all((study.root / name / "run.json").exists() for name in re.findall(r"runs/[^\s,]+", " ".join(lines)))
        page.get_by_role("link", name="Close").click()
        expect(page.locator("aside:visible")).to_have_count(0)


def test_dvcs_plots_page_draws_the_curves_at_whole_epochs(page, study, tmp_path):
    shutil.copytree(study.reports / "curves", tmp_path / "reports" / "curves")
    plots = (REPOSITORY / "dvc.yaml").read_text(encoding="utf-8").partition("\nplots:")
    (tmp_path / "dvc.yaml").write_text("".join(plots[1:]), encoding="utf-8")
    (tmp_path / ".dvc").mkdir()
    (tmp_path / ".dvc" / "config").write_text("[core]\nno_scm = true\nanalytics = false\ncheck_update = false\n")
    run(study.at(tmp_path), "dvc", "plots", "show")
    # The page asks a CDN for Vega, Vega-Lite and Vega-Embed. This one script is all three.
    bundle = vl_convert.javascript_bundle(vl_version="5.8")
    page.route("https://**/*", lambda route: route.fulfill(body=bundle if "vega-embed" in route.request.url else ""))
    show(page, tmp_path / "dvc_plots" / "index.html", LAPTOP)
    expect(page.locator(".vega-embed .marks")).to_have_count(2, timeout=60_000)
    drawn = page.locator(".vega-embed").filter(has_text="KL divergence")
    expect(drawn.locator(".mark-line path")).to_have_count(2)
    ticks = drawn.locator("[aria-label^=X-axis] .role-axis-label text").all_text_contents()
    assert [tick for tick in ticks if tick] == ["9", "10"]
