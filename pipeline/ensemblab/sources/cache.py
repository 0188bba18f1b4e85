"""The folder that all studies share for built-in data sets and unpacked archives. What is in its place is whole."""

import hashlib
import os
import re
import shutil
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from filelock import FileLock
from platformdirs import user_cache_path

from ensemblab.errors import UserError
from ensemblab.sources.images import is_clutter
from ensemblab.sources.names import as_text

ARCHIVE = re.compile(r"\.(zip|tar|tgz|tbz2|txz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
MAX_RATIO, MIN_LIMIT, MAX_LIMIT = 100, 10**9, 256 * 10**9  # the limit is this many times its size, between these bytes
BLOCK = 4096  # what even an empty file takes


def cache_folder() -> Path:
    return Path(os.environ.get("ENSEMBLAB_CACHE") or user_cache_path("ensemblab")).expanduser().absolute()


def build_once(product: Path, build: Callable[[Path], object]) -> None:
    """Unless `product` exists, call `build` with an empty folder, in which it makes an entry of `product`'s name."""
    if product.exists():  # before the lock, so that a complete cache may be read-only
        return
    product.parent.mkdir(parents=True, exist_ok=True)
    scratch = product.with_name(f".{product.name}.part")
    with FileLock(product.with_name(f".{product.name}.lock")):
        if product.exists():
            return
        shutil.rmtree(scratch, ignore_errors=True)  # what a killed process left
        scratch.mkdir()
        try:
            build(scratch)
            (scratch / product.name).rename(product)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def unpacked(path: Path) -> Path:
    """A user's archive as a folder. The cache keeps only its latest content."""
    home, status = cache_folder() / "archives" / hashlib.sha256(bytes(path.resolve())).hexdigest()[:16], path.stat()
    folder = home / f"{status.st_size}-{status.st_mtime_ns}-{status.st_ino}" / path.name
    home.mkdir(0o700, parents=True, exist_ok=True)
    for earlier in set(home.iterdir()) - {folder.parent}:
        shutil.rmtree(earlier, ignore_errors=True)
    build_once(folder, lambda scratch: unpack(path, scratch / path.name))
    return folder


def unpack(path: Path, folder: Path) -> None:
    """A zip or tar may hold only plain files, inside itself, up to a limit. All are checked before any is written."""
    limit, needed, files = min(max(MAX_RATIO * path.stat().st_size, MIN_LIMIT), MAX_LIMIT), 0, {}
    folder.mkdir(exist_ok=True)
    is_zip = path.suffix.lower() == ".zip"
    try:
        archive: Any = zipfile.ZipFile(path) if is_zip else tarfile.open(path)  # noqa: SIM115
        with archive:
            for entry, name, size, kind in _zip(archive) if is_zip else _tar(archive):
                place = PureWindowsPath(name)  # which takes both / and \ for separators
                if (needed := needed + BLOCK + size) > limit:
                    raise ValueError(f"it holds more than its limit of {limit / 1e9:,.1f} GB. Unpack it yourself")
                if place.anchor or ".." in place.parts or kind == "link":
                    raise ValueError(f"{as_text(name)} is a link, or a path that leads outside it")
                if kind == "file" and not any(map(is_clutter, place.parts)):
                    files[entry] = folder.joinpath(*place.parts)
            if needed > (free := shutil.disk_usage(folder).free):
                raise ValueError(f"it needs {needed / 1e9:,.2f} GB in {cache_folder()}, which has {free / 1e9:,.2f}")
            for entry, file in files.items():
                file.parent.mkdir(parents=True, exist_ok=True)
                with (archive.open if is_zip else archive.extractfile)(entry) as source, file.open("xb") as target:
                    shutil.copyfileobj(source, target)
    except Exception as error:  # each kind of compression has its own types of error
        raise UserError(f"{path} cannot be unpacked: {error}") from error


def _zip(archive: zipfile.ZipFile) -> Iterator[tuple[object, str, int, str]]:
    for entry in archive.infolist():
        name = entry.filename
        if not entry.flag_bits & 0x800:  # macOS and Linux write UTF-8 without saying so
            with suppress(UnicodeError):
                name = name.encode("cp437").decode()
        kind = "link" if entry.external_attr >> 28 == 0xA else "folder" if name.endswith(("/", "\\")) else "file"
        yield entry, name, entry.file_size, kind


def _tar(archive: tarfile.TarFile) -> Iterator[tuple[object, str, int, str]]:
    for entry in archive:
        yield entry, entry.name, entry.size, "file" if entry.isfile() else "folder" if entry.isdir() else "link"
    # tarfile takes a missing or damaged header for the end. Reading on also has gzip check its checksum.
    if not (padding := archive.fileobj.read(2**24)) or any(padding):
        raise EOFError("it is cut short or damaged")
