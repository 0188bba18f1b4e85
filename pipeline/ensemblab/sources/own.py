"""A user's own data: which kind of source a path is, and its listing."""

from pathlib import Path
from typing import Literal

from ensemblab.config.pixels import Fit, Intensity
from ensemblab.errors import UserError
from ensemblab.sources.folders import read_folder, read_test_folder
from ensemblab.sources.listing import Listing
from ensemblab.sources.npz import list_npz
from ensemblab.sources.photos import Photo, list_photos
from ensemblab.sources.table import is_table, read_table

Kind = Literal["folder", "csv", "npz"]
PHOTO_SIZE = 128


def kind_of(path: Path) -> Kind:
    if path.is_dir():
        return "folder"
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if is_table(path):
        return "csv"
    if path.suffix.lower() == ".npz":
        return "npz"
    raise UserError(f"{path} is not a folder, a .csv or an .npz. Unpack an archive, and save a workbook as CSV.")


def read_photos(path: Path) -> list[Photo]:
    return read_folder(path) if kind_of(path) == "folder" else list(read_table(path).values())


def list_own(
    path: Path, size: int | None, fit: Fit = "crop", intensity: Intensity = None, evaluation_only: bool = False
) -> Listing:
    if kind_of(path) != "npz":
        photos = read_test_folder(path) if evaluation_only and path.is_dir() else read_photos(path)
        return list_photos(photos, size or PHOTO_SIZE, fit=fit, intensity=intensity)
    if intensity:
        raise UserError(f"`intensity` is for image files, and {path} holds arrays. Scale those before you save them.")
    return list_npz(path, size, fit, evaluation_only)
