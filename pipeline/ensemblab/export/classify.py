"""From photos to labels, without ensemblab: prints path,label,probability.

It needs NumPy, Pillow, and torch or onnxruntime. For scientific images it also needs tifffile and imagecodecs, and
for HEIC, pi-heif.
"""

import argparse
import csv
import hashlib
import json
import os
import re
import sys
import unicodedata
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from ensemblab.sources.images import UnreadableError, find_images, is_blank, load_image

BATCH = 64
FORMULA = re.compile(r"(?![+-]\d+([.,]\d+)?\Z)[\s\0-\x1f]*[=+@-]")  # what a spreadsheet would run: not a number
Program = Callable[[NDArray[np.uint8]], Any]  # from (batch, height, width, channels) to [logits] or [logits, decision]


def load(path: Path) -> Program:
    if path.suffix == ".onnx":
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        return lambda images: session.run(None, {"images": images})
    import torch

    return from_torch(torch.export.load(path).module())


def from_torch(module: Any) -> Program:
    import torch

    def run(images: NDArray[np.uint8]) -> list[NDArray[Any]]:
        found = module(torch.from_numpy(images))
        return [each.detach().numpy() for each in ([found] if isinstance(found, torch.Tensor) else found)]

    return run


def write_csv(inputs: list[Path], model: dict[str, Any], run: Program, top: int, output: TextIO) -> None:
    """`model` is the content of model.json. An unreadable image stops no other: all are named at the end."""
    found = {given: find_images(given) if given.is_dir() else [given] for given in inputs}
    if empty := [given for given in inputs if not found[given] or not given.exists()]:
        raise UnreadableError(f"{empty[0]} {'holds no images' if empty[0].exists() else 'does not exist'}.")
    paths = list(dict.fromkeys(path for each in found.values() for path in each))
    labels = [f"'{name}" if FORMULA.match(name) else name for name in model["classes"]]
    stated, writer, unreadable = model["preprocessing"], csv.writer(output, lineterminator="\n"), []
    sets, answers = bool(model.get("decision")) and model["decision"]["label"] is None, {}
    writer.writerow(["path", "label", "probability", *["set"] * sets])
    for start in range(0, len(paths), BATCH):
        images = {}
        for path in paths[start : start + BATCH]:
            try:
                images[path] = load_image(path, stated["shape"], stated["fit"], stated["intensity"])
            except UnreadableError as error:
                unreadable.append(str(error))
        for path, logits, *decided in zip(images, *run(np.stack(list(images.values()))) if images else (), strict=True):
            name, odds = os.fsencode(path).decode(errors="backslashreplace"), np.exp(logits - logits.max())
            cell = f"./{name}" if FORMULA.match(name) else name  # the same file
            order = np.lexsort([-logits, *(~each for each in decided)])
            answers[path] = order[: decided[0].sum() if decided else 1].tolist()
            listed = [json.dumps([model["classes"][label] for label in answers[path]], ensure_ascii=False)] * sets
            writer.writerows([cell, labels[label], f"{odds[label] / odds.sum():.6f}", *listed] for label in order[:top])
            if is_blank(images[path]):
                print(f"warning: the model sees {name} as blank or nearly so", file=sys.stderr)
    for line in scores(found, answers, model["classes"], sets):
        print(line, file=sys.stderr)
    if unreadable:
        count = f"{len(unreadable)} of {len(paths)} images have no prediction:"
        raise UnreadableError("\n  ".join([count, *unreadable]))


def scores(
    found: dict[Path, list[Path]], answers: dict[Path, list[int]], classes: list[str], sets: bool
) -> Iterator[str]:
    """Of the images in a folder that has a class's name, at or below a folder that was given. The innermost counts."""

    def spelling(name: str) -> str:
        return unicodedata.normalize("NFC", name).strip().casefold()

    numbers, truth = {spelling(name): number for number, name in enumerate(classes)}, dict[Path, int]()
    for given, paths in found.items():
        for path in (path for path in paths if path != given and path in answers):
            parts = (given.resolve().name, *path.relative_to(given).parts[:-1])
            names = [spelling(name) for at in range(len(parts)) for name in (parts[at], "/".join(parts[at:]))]
            truth.update((path, numbers[name]) for name in names if name in numbers)
    if not truth:
        return
    true, said = np.array(list(truth.values())), np.array([answers[path][0] for path in truth])
    yield f"{len(truth):,} of {len(answers):,} images are in class folders. Accuracy: {(true == said).mean():.1%}"
    if sets:
        yield f"The set holds the true label for {np.mean([truth[path] in answers[path] for path in truth]):.1%}."
    for number in np.unique(true):
        right, has, answered = (
            int(each.sum()) for each in ((true == number) & (said == number), true == number, said == number)
        )
        precision = f", precision {right / answered:.1%}" if answered else ""
        yield f"  {classes[number]}: recall {right / has:.1%} ({right:,} of {has:,}){precision}"


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, nargs="+", help="image files, or folders of them")
    parser.add_argument("--calibrated", action="store_true", help="divide the logits by the fitted temperature")
    parser.add_argument("--onnx", action="store_true", help="run model.onnx, even if torch could run model.pt2")
    given, model = parser.parse_args(), json.loads((folder / "model.json").read_bytes())
    if (temperature := model["temperature"] if given.calibrated else 1) is None:
        sys.exit("This model has no temperature: its data set had no validation images.")
    has_onnx = (folder / "model.onnx").exists()
    if given.onnx and not has_onnx:
        sys.exit("This export has no model.onnx. Export it again with --onnx.")
    onnx = given.onnx or (has_onnx and not (find_spec("torch") and (folder / "model.pt2").exists()))
    program, runtime = ("model.onnx", "onnxruntime") if onnx else ("model.pt2", "torch")
    if not find_spec(runtime):
        sys.exit(f"{program} needs {runtime}. Run `pip install {runtime}`.")
    for name in (name for name in model["sha256"] if name.startswith(program)):
        with (folder / name).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != model["sha256"][name]:
                sys.exit(f"{name} is damaged: its SHA-256 is not the one in model.json. Copy or export it again.")
    run = load(folder / program)

    def scaled(images: NDArray[np.uint8]) -> list[NDArray[Any]]:
        logits, *decided = run(images)
        return [logits / temperature, *decided]

    write_csv(given.photos, model, scaled, 1, sys.stdout)


if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    sys.path = [path for path in sys.path if Path(path) != here]  # or code/ could pass for the standard library's
    try:
        main(here)
    except OSError as error:
        sys.exit(str(error))
