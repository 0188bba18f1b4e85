"""A study's results as DataFrames. docs/python.md describes them."""

from functools import cached_property
from pathlib import Path

import pandas as pd

from ensemblab.analysis.findings import Findings, analyse
from ensemblab.analysis.images import frame_of, out_of_sample
from ensemblab.analysis.results import as_frame, diverged_rows
from ensemblab.analysis.tuning import trials_frame
from ensemblab.config.plan import read_plan
from ensemblab.errors import UserError
from ensemblab.report.tables.differences import comparisons_frame
from ensemblab.study import Study


class StudyResults:
    """Each table is made from the run folders when it is first used."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings

    @cached_property
    def runs(self) -> pd.DataFrame:
        return as_frame(self._findings.results, diverged_rows(self._findings.plan, self._findings.runs))

    @cached_property
    def comparisons(self) -> pd.DataFrame:
        return comparisons_frame(self._findings)

    @cached_property
    def tuning(self) -> pd.DataFrame:
        return trials_frame(self._findings.tuning)

    @cached_property
    def curves(self) -> pd.DataFrame:
        """A row for each run and epoch, teachers included."""
        jobs = {name: run.record.job for name, run in self._findings.runs.items()}
        rows = [
            {"run": name, "dataset": job.dataset, "model": job.model, "arm": name.split("/")[2], "seed": job.seed} | row
            for name, job in jobs.items()
            for row in self._findings.histories[name]
        ]
        return pd.DataFrame(rows).astype({"epoch": int} if rows else {})

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """A row for each result and test image."""
        frames = [
            frame_of(self._findings, result.dataset, "test", result.predictions, result.runs[0].record.classes).assign(
                run=result.run, model=result.model, arm=result.arm, seed=result.seed
            )
            for arm in self._findings.arms
            for result in arm.results
        ]
        return pd.concat(frames, ignore_index=True).astype({"seed": "Int64"}) if frames else pd.DataFrame()

    @cached_property
    def images(self) -> pd.DataFrame:
        """A row for each image, with its out-of-sample prediction."""
        return out_of_sample(self._findings).drop(columns="row")


def load_study(path: str | Path = ".") -> StudyResults:
    """The results of the finished study in that folder. It needs neither torch, DVC nor MLflow, and writes nothing."""
    if not (study := Study.at(Path(path).expanduser())).params.is_file():
        raise UserError(f"{path} is not a study: it has no params.yaml.")
    return StudyResults(analyse(study, read_plan(study)))
