"""Write and read a run folder."""

import csv
import hashlib
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ensemblab.errors import UserError, damaged
from ensemblab.runs.files import atomic, file_digest
from ensemblab.runs.record import FORMAT, Outcome, Record, Row

CHECKSUMS = "checksums.json"


@dataclass(frozen=True)
class Run:
    """A run that has ended. One with a `record.divergence` has the history before that epoch, and no arrays.

    Arrays are read when asked for; SPLIT is `test`, or `val` where there is one.

    SPLIT_logits (n, classes), SPLIT_labels (n,)   every run; float32 and int64
    SPLIT_members (k, n, classes)                  INE's heads, or FGE's members
    SPLIT_teacher (n, classes)                     INE's teacher
    activations (members, n, units)                STE: the first layer's members before averaging, without noise
    map_images (n, height, width, channels)        ine_l2sp on a convolutional network: uint8 test images,
    map_labels (n,)                                their classes,
    map_teacher (n, h, w), map_heads (k, n, h, w)  and the class activation maps for those classes
    """

    folder: Path
    record: Record
    outcome: Outcome

    def history(self) -> list[Row]:
        """A row for each epoch. A metric that was not measured in an epoch is absent from its row."""
        path, epochs, ended = self.folder / "history.csv", self.record.job.epochs, self.record.divergence
        try:
            text = path.read_text(encoding="utf-8-sig")
            lines = csv.DictReader(text.splitlines())
            rows = [{key: float(value) for key, value in line.items() if value} for line in lines]
        except (FileNotFoundError, ValueError, TypeError, csv.Error) as error:
            raise damaged(path) from error
        expected = [
            epoch for epoch in epochs if not ended or (ended.run == self.record.job.name and epoch < ended.epoch)
        ]
        if [row.get("epoch") for row in rows] != expected or not text.endswith("\n"):
            raise damaged(path)
        return rows

    def array(self, name: str) -> NDArray[Any] | None:
        try:
            with safe_open(self.folder / "logits.safetensors", "numpy") as file:
                return np.asarray(file.get_tensor(name)) if name in file.keys() else None  # noqa: SIM118
        except (FileNotFoundError, SafetensorError) as error:
            raise damaged(self.folder / "logits.safetensors") from error


def weights_file(folder: Path, name: str) -> Path:
    return folder / "weights" / f"{name}.safetensors"


def write_run(
    folder: Path, record: Record, history: list[Row], arrays: Mapping[str, NDArray[Any]], weights: Mapping[str, Path]
) -> None:
    """run.json comes last: without it a folder is not a run."""
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "weights").mkdir(parents=True)
    for name, source in weights.items():
        shutil.copyfile(source, weights_file(folder, name))
    if record.divergence:  # DVC keeps no empty folder
        (folder / "weights" / "DIVERGED").write_bytes(f"{record.divergence}\n".encode())
    save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, folder / "logits.safetensors")
    with (folder / "history.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list({key: None for row in history for key in row}), lineterminator="\n")
        writer.writeheader()
        writer.writerows({**row, "epoch": int(row["epoch"])} for row in history)
    write_checksums(folder, content := record.model_dump_json(indent=1).encode())
    with atomic(folder / "run.json") as path:
        path.write_bytes(content)


def write_checksums(folder: Path, record: bytes | None = None) -> None:
    """`record` is the content of run.json, where that is still to be written."""
    files = [folder / "history.csv", folder / "logits.safetensors", *sorted(folder.glob("weights/*.safetensors"))]
    listed = {path.relative_to(folder).as_posix(): file_digest(path) for path in files}
    listed["run.json"] = hashlib.sha256(record or (folder / "run.json").read_bytes()).hexdigest()
    (folder / CHECKSUMS).write_bytes(json.dumps(listed, indent=1).encode())


def read_run(folder: Path) -> Run:
    path = folder / "run.json"
    if not path.is_file():
        raise UserError(f"{folder} holds no finished run. Run `dvc repro`, or `dvc pull`.")
    try:
        if (version := json.loads(path.read_bytes())["format"]) > FORMAT:
            raise UserError(f"{folder} has format {version}, from a later ensemblab. Upgrade to read it.")
        record = Record.model_validate_json(path.read_bytes())
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path) from error
    if record.outcome is None:
        raise UserError(f"{folder} holds no finished run. Run `dvc repro`.")
    return Run(folder, record, record.outcome)
