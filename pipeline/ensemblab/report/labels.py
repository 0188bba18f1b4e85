"""predictions.csv, and labels.html: the labels that may be wrong, and the recommended model's worst mistakes."""

import io
from pathlib import Path
from typing import Any

from PIL import Image

from ensemblab.analysis.findings import Findings
from ensemblab.data.store import read_data
from ensemblab.data.subsets import tested_images
from ensemblab.report.frames import out_of_sample
from ensemblab.report.page import template
from ensemblab.sources.describe import FORMULA

DOUBTED, MISTAKES = 60, 30  # the most pictures of each kind, for a data set
SIDE = 256  # pixels


def write_labels(findings: Findings, folder: Path) -> None:
    frame, sections = out_of_sample(findings), []
    for model in findings.recommendations:
        setting = model.single.arm.setting
        own, data = frame[frame.dataset == setting.dataset], read_data(prepared := findings.study.data(setting.dataset))
        images = {"train": data.train.images, "val": data.val.images, "test": tested_images(prepared)}
        doubted = own[own.suggested != ""].sort_values("label_probability", kind="stable")
        wrong = own[(own.split == "test") & (own.label != own.predicted)]
        cards = {
            kind: [(row, _picture(images[row["split"]][row["row"]])) for row in rows[:most].to_dict("records")]
            for kind, rows, most in (("doubted", doubted, DOUBTED), ("mistakes", wrong, MISTAKES))
        }
        counts = {"doubts": len(doubted), "wrong": len(wrong), "has_training": (own.split == "train").any()}
        sections.append({"title": setting.dataset_label, "model": model.folders, **cards, **counts})
    (folder / "labels.html").write_bytes(template("labels.html").render(sections=sections).encode())
    for column, mark in (("path", "./"), ("label", "'"), ("predicted", "'"), ("suggested", "'")):
        frame[column] = [FORMULA.sub(mark, text) for text in frame[column]]
    frame.drop(columns="row").to_csv(folder / "predictions.csv", index=False, lineterminator="\n", float_format="%.6g")


def _picture(pixels: Any) -> bytes:
    image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
    image.thumbnail((SIDE, SIDE))
    image.save(buffer := io.BytesIO(), "WEBP", quality=90, lossless=max(image.size) <= 64, method=0)
    return buffer.getvalue()
