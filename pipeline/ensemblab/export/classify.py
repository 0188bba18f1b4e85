"""From photos to labels, without ensemblab: prints path,label,probability.

It needs NumPy, Pillow and torch, or with --onnx, onnxruntime in place of torch. For TIFF and scientific images it
also needs tifffile and imagecodecs, and for HEIC, pillow-heif.
"""

import argparse
import csv
import hashlib
import io
import json
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageOps

FORMATS = ["JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "JPEG2000", "PPM", "AVIF"]
FORMULA = re.compile(r"[\s\0-\x1f]*[=+@-]")  # what a spreadsheet would run
SRGB = ImageCms.createProfile("sRGB")
TURNS = dict(enumerate(map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), 2))  # what undoes EXIF orientations 2 to 8


def read(path: Path, stated: dict[str, Any]) -> NDArray[np.uint8]:
    """The model's input: upright, in sRGB on white, and fitted. `stated` is model.json's `preprocessing`."""
    height, width, channels = stated["shape"]
    with path.open("rb") as file:
        image, orientation, profile = decode(file, 2 * max(height, width), stated["intensity"])
    if orientation in TURNS:
        image = image.transpose(TURNS[orientation])
    if image.has_transparency_data:
        layer, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    elif image.mode not in ("L", "CMYK"):
        image = image.convert("RGB")
    with suppress(ImageCms.PyCMSError):  # no colour profile, or a damaged one
        image = ImageCms.buildTransform(io.BytesIO(profile), SRGB, image.mode, "RGB").apply(image)
    image, resample = image.convert("RGB"), Image.Resampling[stated["fit_filter"].upper()]
    if stated["fit"] == "crop":
        fitted = ImageOps.fit(image, (width, height), resample)
    else:
        scale = min(width / image.width, height / image.height)
        inner = (max(1, round(scale * image.width)), max(1, round(scale * image.height)))
        image = image.resize(inner if stated["fit"] == "pad" else (width, height), resample)
        fitted = Image.new("RGB", (width, height))
        fitted.paste(image, ((width - image.width) // 2, (height - image.height) // 2))
    return np.array(fitted.convert("L" if channels == 1 else "RGB")).reshape(height, width, channels)


def decode(file: IO[bytes], side: int, intensity: list[float] | None) -> tuple[Image.Image, Any, bytes]:
    """The picture in 8 bits, with the orientation and the colour profile that are still to be applied."""
    start, formats = file.read(32), FORMATS
    file.seek(0)
    if start[:2] in (b"II", b"MM"):
        import tifffile

        page: Any = tifffile.TiffFile(file).pages.first
        grey, deep = page.photometric < 2, np.max(page.bitspersample) > 8
        if (grey and page.samplesperpixel > 1) or (deep and (page.extrasamples or page.photometric > 2)):
            raise ValueError("this script reads no grey or deep TIFF with further bands. Use `ensemblab predict`")
        if deep:
            image = in_8_bits(np.dstack(page.asarray(squeeze=False)[:, 0]), intensity)
            profile = b"" if grey else page.tags.valueof("InterColorProfile", b"")
            return ImageOps.invert(image) if page.photometric == 0 else image, page.tags.valueof("Orientation"), profile
    if start[4:8] == b"ftyp" and b"avif" not in start:
        import pillow_heif

        pillow_heif.register_heif_opener()
        formats = ["HEIF"]
    image = opened = Image.open(file, formats=formats)
    opened.draft(None, (side, side))  # as in training, a large JPEG is decoded at a fraction of its size
    opened.load()
    orientation, profile = None, opened.info.get("icc_profile") or b""
    with suppress(Exception):  # damaged EXIF
        orientation = opened.getexif().get(0x0112)
    if opened.mode.startswith(("I", "F")):
        image, profile = in_8_bits(np.atleast_3d(np.asarray(opened)), intensity), b""
    elif intensity and opened.format == "PNG" and start[24] == 16:  # Pillow drops the low byte of colours
        import imagecodecs

        file.seek(0)
        image = in_8_bits(imagecodecs.png_decode(file.read()), intensity)
    return image, orientation, profile


def in_8_bits(values: NDArray[Any], intensity: list[float] | None) -> Image.Image:
    """`values` is (height, width, channels), perhaps with alpha. `intensity` has what becomes black, and white."""
    colours, alpha = np.split(values, [1 if values.shape[2] < 3 else 3], axis=2)
    if intensity:
        black, white = intensity
        colours = colours.astype(np.promote_types(values.dtype, np.float32)).clip(black, white)
        colours = np.nan_to_num(255 * ((colours - black) / (white - black))).round()
    elif values.dtype.kind == "f" or values.min() < 0 or values.max() > 65_535:
        raise ValueError("its pixels have no fixed range, and the model has no `intensity`")
    else:
        colours = colours // 256
    pixels = np.dstack([colours, (alpha / 257).round()]).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def load(path: Path) -> Callable[[NDArray[np.uint8]], Any]:
    """A function from uint8 (batch, height, width, channels) to logits."""
    if path.suffix == ".onnx":
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        return lambda images: session.run(["logits"], {"images": images})[0]
    import torch

    program = torch.export.load(path).module()
    return lambda images: program(torch.from_numpy(images)).detach().numpy()


def main(folder: Path) -> str | None:
    """What went wrong, if anything."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, nargs="+")
    parser.add_argument("--calibrated", action="store_true", help="divide the logits by the fitted temperature")
    parser.add_argument("--onnx", action="store_true", help="run model.onnx, and not model.pt2")
    given, model = parser.parse_args(), json.loads((folder / "model.json").read_bytes())
    program, temperature = "model.onnx" if given.onnx else "model.pt2", model["temperature"] if given.calibrated else 1
    if temperature is None:
        return "This model has no temperature: its data set had no validation images."
    if program not in model["sha256"]:
        return f"This export has no {program}. Export it again with --onnx."
    for name in (name for name in model["sha256"] if name.startswith(program)):
        with (folder / name).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != model["sha256"][name]:
                return f"{name} is damaged: its SHA-256 is not the one in model.json. Copy or export it again."
    run, writer, unreadable = load(folder / program), csv.writer(sys.stdout, lineterminator="\n"), []
    writer.writerow(["path", "label", "probability"])
    for path in given.photos:
        try:
            pixels = read(path, model["preprocessing"])
        except Exception as error:  # decoders fail on damaged files with many types of error
            unreadable.append(f"{path}: {error}")
            continue
        logits = run(pixels[None])[0] / temperature
        texts = [f"'{text}" if FORMULA.match(text) else text for text in (str(path), model["classes"][logits.argmax()])]
        writer.writerow([*texts, f"{1 / np.exp(logits - logits.max()).sum():.6f}"])
    return "\n".join(unreadable) or None


if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    sys.path = [path for path in sys.path if Path(path) != here]  # or code/ could pass for the standard library's
    sys.exit(main(here))
