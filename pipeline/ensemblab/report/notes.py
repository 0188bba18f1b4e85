"""What a reader must know before trusting a number. Each table carries the notes that bear on its own runs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ensemblab.analysis.arms import Arm, grouped
from ensemblab.analysis.doubts import Doubt
from ensemblab.analysis.findings import Findings
from ensemblab.analysis.tuning import TunedArm
from ensemblab.config.specs import Plan
from ensemblab.data.about import About, about_file, read_about
from ensemblab.runs.divergence import account
from ensemblab.runs.folder import Run
from ensemblab.study import Study

DEMONSTRATION = "A study on the Fashion-MNIST sample demonstrates the pipeline, and is no evidence about the methods."


@dataclass(frozen=True)
class Caveats:
    """`abouts` lacks a data set whose about.json is gone. `outdated` names the runs that other code trained.

    `experiment` is the DVC experiment that the report is built in, if any. `doubts` are by result.
    """

    plan: Plan
    abouts: dict[str, About]
    outdated: frozenset[str]
    experiment: str = ""
    doubts: Mapping[str, Sequence[Doubt]] = field(default_factory=dict)
    diverged: Sequence[Arm] = ()
    tuning: Sequence[TunedArm] = ()

    def notes(self, arms: Sequence[Arm], timed: bool = False) -> list[str]:
        runs = {run.record.job.name: run for arm in arms for result in arm.results for run in result.runs}
        places = {(arm.setting, arm.info.family) for arm in arms}
        lost = [run for arm in self.diverged if (arm.setting, arm.info.family) in places for run in arm.diverged]
        notes = self.scope(arms) + account(self.plan, lost)
        if len(precisions := _distinct(run.record.environment.precision for run in runs.values())) > 1:
            notes.append(f"Mixed precisions: these runs trained in {' and '.join(precisions)}. runs.csv says which.")
        if len(versions := _distinct(run.record.environment.versions.get("torch", "?") for run in runs.values())) > 1:
            notes.append(f"Mixed versions of torch: these runs trained with {' and '.join(versions)}.")
        loops = _distinct(run.record.job.revisions["loop"] for run in runs.values())
        if len(loops) > 1 or any(len({str(result.job.revisions) for result in arm.results}) > 1 for arm in arms):
            notes.append("Mixed numerics: these runs trained with different revisions of the code. See each run.json.")
        if timed and len(machines := _distinct(map(machine, runs.values()))) > 1:
            notes.append(f"Mixed devices, so times are not comparable: {'; '.join(machines)}.")
        if changed := [name for name in runs if name in self.outdated]:
            notes.append(
                f"The source code has changed since {len(changed)} of these {len(runs)} runs trained "
                f"({', '.join(changed[:3])}{', ...' * (len(changed) > 3)}). Run dvc repro to train them again."
            )
        if edges := [each for each in self.tuning if each.arm in arms and each.edges]:
            named = "; ".join(dict.fromkeys(f"{each.label} ({', '.join(each.edges)})" for each in edges))
            notes.append(
                f"The best trial is at the edge of what was tried, so a better one may lie beyond: {named}. "
                "Raise tuning.trials, or move the range in tuning.ranges."
            )
        results = [result.run for arm in arms for result in arm.results]
        doubts = (doubt for run in results for doubt in self.doubts.get(run, ()))
        for kind, found in grouped(doubts, lambda doubt: doubt.kind).items():
            first = "For one, " if len(found) > 1 else "Namely, "
            notes.append(f"{kind} in {len(found)} of {counted(len(results), 'result')}. {first}{found[0].reason}.")
        for dataset, label in {arm.setting.dataset: arm.setting.dataset_label for arm in arms}.items():
            notes += self._data_notes(dataset, label)
        return notes

    def scope(self, arms: Sequence[Arm]) -> list[str]:
        """Whose results these are, and why they are no evidence, if they are none. Figures carry these too."""
        # Of the past, so that it stays true once `dvc exp apply` has made these files the study's own.
        notes = [f"Computed for the sweep point or DVC experiment {self.experiment}."] if self.experiment else []
        if trial := self.plan.trial:
            notes.append(
                f"Trial run, shrunk to at most {trial.epochs} epochs and {trial.images:,} images a split: "
                "it tries the wiring, and its numbers say nothing about the methods."
            )
        if folds := self.plan.folds:
            notes.append(
                f"Cross-validated in {folds} folds: a seed's test score covers every image but the validation images, "
                "each by the fold that did not train on it. Costs are one fold's, and bands are over folds too."
            )
        sampled = {data.name for data in self.plan.datasets if data.source == "fashion-sample"}
        return notes + [DEMONSTRATION] * any(arm.setting.dataset in sampled for arm in arms)

    def _data_notes(self, dataset: str, label: str) -> Iterator[str]:
        about, listed = self.abouts.get(dataset), f"data/{dataset}/about/about.json"
        if about is None:
            yield f"It is unknown whether training images leak into the test set of {label}: {listed} is missing."
            return
        for pairs, harm in (
            (about.leaks, "training and test images"),
            (about.val_in_train, "training and validation images, which flatters validation scores"),
            (about.val_in_test, "validation and test images, so what is chosen on validation data has seen test data"),
        ):
            if pairs:
                yield f"Leak in {label}: {counted(len(pairs), 'pair')} of identical {harm}. See {listed}."
        for kind, found, noun, harm in (
            ("Skipped", about.skipped, "unreadable file", ""),
            ("Blank", about.blank, "image", " stored as nearly one colour"),
            ("Cut", about.cut, "image", " that lost much to the centre cut, which `fit: pad` avoids"),
        ):
            if found:
                yield f"{kind} in {label}: {counted(len(found), noun)}{harm}. See {listed}."


def find_caveats(study: Study, findings: Findings) -> Caveats:
    folders = {job.dataset: study.data(job.dataset) for job in findings.plan.jobs}
    abouts = {name: read_about(folder) for name, folder in folders.items() if about_file(folder).is_file()}
    planned = {job.name: job.revisions for job in findings.plan.jobs}
    outdated = frozenset(name for name, run in findings.runs.items() if run.record.job.revisions != planned[name])
    return Caveats(findings.plan, abouts, outdated, diverged=findings.diverged, tuning=findings.tuning)


def machine(run: Run) -> str:
    environment = run.record.environment
    return f"{environment.device}, {counted(environment.threads, 'thread')}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _distinct(values: Iterable[str]) -> list[str]:
    return sorted(set(values))
