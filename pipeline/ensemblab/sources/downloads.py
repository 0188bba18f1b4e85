"""The cache of built-in data sets that all studies share, laid out as a torchvision root.

Whatever is downloaded or unpacked goes to a scratch folder first and is then renamed into place, so a file or
folder that is in its place is whole.
"""

import errno
import gzip
import os
import shutil
import socket
import sys
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path
from torchvision.datasets.utils import check_integrity, download_url

from ensemblab.errors import UserError

SILENCE_SECONDS = 60


@dataclass(frozen=True)
class Download:
    """`file` is its path in the cache. An archive `unpacks` to a file or folder of that name beside it."""

    url: str
    file: Path
    md5: str | None
    unpacks: str | None = None

    @property
    def product(self) -> Path:
        return self.file.with_name(self.unpacks) if self.unpacks else self.file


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


def fetch(downloads: Sequence[Download]) -> None:
    """Put every download's product in its place, from a file that the user put there or else from the network."""
    for download in downloads:

        def build(scratch: Path, download: Download = download) -> None:
            if download.file.exists():
                _unpack_supplied(download, scratch)
            else:
                with _explained(download, downloads):
                    _download(download, scratch)

        build_once(download.product, build)


def _download(download: Download, scratch: Path) -> None:
    print(f"Downloading {download.url}", file=sys.stderr, flush=True)
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(SILENCE_SECONDS)  # torchvision sets none, and would wait for ever
    try:
        download_url(download.url, scratch, download.file.name, download.md5)
    finally:
        socket.setdefaulttimeout(before)
    if not download.unpacks:
        return
    try:
        _unpack(scratch / download.file.name, scratch / download.unpacks)
    except BaseException:
        if download.md5:  # it is known to be whole, so a full disk or Ctrl-C need not cost the download
            (scratch / download.file.name).rename(download.file)
        raise


@contextmanager
def _explained(failed: Download, downloads: Sequence[Download]) -> Iterator[None]:
    try:
        yield
    except (OSError, HTTPException, RuntimeError, UserError) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        cause = "it arrived cut short or damaged" if isinstance(error, RuntimeError | UserError) else error
        lacking = [each for each in downloads if not each.product.exists() and not each.file.exists()]
        raise UserError(
            f"Could not download {failed.file.name}: {cause}. Run the same command again, or fetch these yourself:"
            + "".join(f"\n  {each.url}\n    to {each.file}" for each in lacking)
        ) from error


def _unpack_supplied(download: Download, scratch: Path) -> None:
    if not check_integrity(download.file, download.md5):
        raise UserError(
            f"{download.file} is cut short or is another file: its MD5 should be {download.md5}. "
            f"Delete it, or replace it with {download.url}"
        )
    _unpack(download.file, scratch / download.product.name)


def _unpack(archive: Path, product: Path) -> None:
    try:
        if archive.name.endswith((".tar.gz", ".tgz")):
            _untar(archive, product.parent)
        else:
            with gzip.open(archive) as packed, product.open("wb") as file:
                shutil.copyfileobj(packed, file)
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise UserError(f"{archive} is cut short or damaged ({error}). Delete or replace it.") from error
    if not product.exists():
        raise UserError(f"{archive} is not the expected archive: it has no {product.name}. Delete or replace it.")


def _untar(archive: Path, folder: Path) -> None:
    """Only the content of plain files, and only inside `folder`. tarfile's own `filter` needs Python 3.11.4."""
    with tarfile.open(archive) as tar:
        for member in tar:
            target = Path(os.path.normpath(folder / member.name))
            if not target.is_relative_to(os.path.normpath(folder)) or not (member.isfile() or member.isdir()):
                raise tarfile.TarError(f"{member.name} is a link or a device, or leads outside the archive")
            (target if member.isdir() else target.parent).mkdir(parents=True, exist_ok=True)
            if packed := tar.extractfile(member):
                with target.open("wb") as file:
                    shutil.copyfileobj(packed, file)
