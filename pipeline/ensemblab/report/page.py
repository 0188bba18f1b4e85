"""index.html: the whole report in one file that needs no network and no script, with links to the files beside it."""

import base64
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from ensemblab.analysis.arms import grouped
from ensemblab.analysis.findings import Findings
from ensemblab.report import notes
from ensemblab.report.answer import advise, headline
from ensemblab.report.figures.canvas import Chart
from ensemblab.report.tables.differences import entries_of, how_to_read
from ensemblab.report.tables.model import Table
from ensemblab.report.wording import SCORES, joined

_METHODS = {
    "plain": "Ordinary training of one network, which the other methods are judged against.",
    "sgd": "Stochastic gradient descent: ordinary training of one network.",
    "ine": "In-Network Ensemble (Li et al., 2021). A trained network teaches a copy of itself with several heads.",
    "ine_plus": "INE that starts from an SWA network (Li et al., 2021).",
    "ine_plus_plus": "INE+ and that SWA network, predicting together (Li et al., 2021).",
    "ine_l2sp": "In-Network Ensemble (Li et al., 2021). Several heads learn from a network fine-tuned with L²-SP.",
    "swa": "Stochastic weight averaging (Izmailov et al., 2018). It averages the weights of late training.",
    "swag": "SWA-Gaussian (Maddox et al., 2019). Networks drawn around the averaged weights predict together.",
    "ema": "An exponential moving average of the weights (Morales-Brotons et al., 2024).",
    "fge": "Fast geometric ensembling (Garipov et al., 2018). Networks from short cycles of the rate predict together.",
    "deep_ensemble": "The plain networks of all seeds, predicting together (Lakshminarayanan et al., 2017).",
    "split_ensemble": "A deep ensemble whose networks share one network's budget.",
    "snapshot": "Networks from the ends of several cycles of one run, predicting together (Huang et al., 2017).",
    "soup": "The mean of the weights of several short fine-tunings (Wortsman et al., 2022).",
    "batch_ensemble": "Members that share their weights, and each scale them in their own way (Wen et al., 2020).",
    "mimo": "Multi-input multi-output (Havasi et al., 2021). One network learns to classify several images at once.",
    "packed": "Several narrow networks packed into one (Laurent et al., 2023).",
    "mc_dropout": "Monte Carlo dropout (Gal and Ghahramani, 2016). It averages predictions made with dropout left on.",
    "dense": "Ordinary training without dropout.",
    "dropout": "Ordinary training that drops hidden units at random (Srivastava et al., 2014).",
    "ste_dropout": "Stochastically trained ensemble layers (Labach et al., 2019): each averages several, with dropout.",
    "ste_dropconnect": "Stochastically trained ensemble layers (Labach et al., 2019) that drop single weights.",
    "l2": "Ordinary fine-tuning, with weight decay toward zero.",
    "l2_swa": "Ordinary fine-tuning with stochastic weight averaging (Izmailov et al., 2018).",
    "l2sp": "Fine-tuning that pulls the weights toward their starting point (Li, Grandvalet and Davoine, 2018).",
    "distillation": "A network that learns from its teachers' probabilities (Hinton et al., 2015).",
    "probe": "A linear classifier on the features of the pretrained network, which stays frozen.",
}


def template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader(__package__, ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests["table"] = lambda item: isinstance(item, Table)
    environment.filters["base64"] = lambda png: base64.b64encode(png).decode()
    return environment.get_template(name)


def render_page(findings: Findings, contents: Sequence[tuple[str, str, Table | Chart]]) -> str:
    """`contents` has each table or figure after its section and its place: "open", "folded" or "file"."""
    comparisons, arms = findings.comparisons, findings.every_arm
    methods = grouped((arm for arm in findings.arms if not arm.variant), lambda arm: arm.results[0].method)
    bounds = [0, *(x for c in comparisons for x in c.difference.interval or [c.difference.mean])]
    return template("page.html").render(
        title=findings.plan.title,
        headline=headline(findings),
        score=SCORES[findings.plan.score],
        differences=grouped(((c, entries_of(c)) for c in comparisons), lambda pair: pair[0].arm.setting),
        place=lambda x: f"{3 + 94 * (x - min(bounds)) / (max(bounds) - min(bounds) or 1):.1f}%",
        how_to_read=how_to_read(findings, comparisons),
        advice=list(advise(findings)),
        scope=list(notes.scope(findings, arms)),
        verdict_notes=list(notes.verdict_notes(findings)),
        caveats=[*notes.progress(findings), *notes.caveats(findings, arms)],
        methods={joined(a.label for a in own): _METHODS[name] for name, own in methods.items() if name in _METHODS},
        sections=grouped((each for each in contents if each[1] != "file"), lambda each: each[0]),
        files=[item for _, _, item in contents],
    )
