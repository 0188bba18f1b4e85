"""A zip or tar reads as the folder that it holds, and writes nothing anywhere else."""

import io
import os
import shutil
import tarfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from ensemblab.errors import UserError
from ensemblab.sources import cache
from listed import listed, paint

PETS = {"train": {1: "cat", 2: "ägg"}, "test": {3: "cat"}}


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.setenv("ENSEMBLAB_CACHE", str(tmp_path / "cache"))
    paint(tmp_path / "pets", {"train/cat/1.png": 1, "train/ägg/2.png": 2, "test/cat/3.png": 3})
    return tmp_path / "pets"


def packed(photos, kind):
    return Path(shutil.make_archive(photos, kind, photos.parent, photos.name))


def unpacked_images(photos):
    return list(photos.parent.glob("cache/**/*.png"))


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_reads_as_its_folder_and_a_new_one_replaces_the_old(photos, kind):
    assert listed(packed(photos, kind)) == PETS
    paint(photos, {"test/cat/3.png": 4})
    assert listed(packed(photos, kind))["test"] == {4: "cat"}
    assert len(unpacked_images(photos)) == 3


@pytest.mark.parametrize(("encoding", "names"), [("utf-8", ["äö", "üé"]), ("cp437", ["äöäö", "üéüé"])])
def test_names_in_a_zip_that_does_not_state_their_encoding(photos, encoding, names):
    with zipfile.ZipFile(path := photos.parent / "old.zip", "w") as archive:
        archive.writestr("AAAA\\1.png", (photos / "train/cat/1.png").read_bytes())
        archive.writestr("BBBB\\1.png", (photos / "train/ägg/2.png").read_bytes())
        archive.writestr("__MACOSX/AAAA/._1.png", b"")
    first, second = (name.encode(encoding) for name in names)
    path.write_bytes(path.read_bytes().replace(b"AAAA", first).replace(b"BBBB", second))
    assert listed(path) == {"train": {1: names[0], 2: names[1]}}


@pytest.mark.parametrize("kind", ["zip", "tar"])
@pytest.mark.parametrize(
    "name", ["../../../../../out.png", "a\\..\\..\\out.png", "{here}/out.png", "C:out.png", "link"]
)
def test_a_path_that_leads_outside_is_refused_before_anything_is_written(photos, kind, name):
    path, name = packed(photos, kind), name.format(here=photos.parent)
    if kind == "zip":
        (entry := zipfile.ZipInfo(name)).external_attr = (0o120777 if name == "link" else 0o100644) << 16
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(entry, "..")
    else:
        (entry := tarfile.TarInfo(name)).type = tarfile.SYMTYPE if name == "link" else tarfile.REGTYPE
        with tarfile.open(path, "a") as archive:
            archive.addfile(entry, io.BytesIO())
    with pytest.raises(UserError, match="a link, or a path that leads outside"):
        listed(path)
    assert not [*photos.parent.rglob("out.png"), *unpacked_images(photos)]


def test_an_archive_over_its_limit_is_refused_from_its_headers(photos, monkeypatch):
    (entry := tarfile.TarInfo("cat/huge.png")).size = 10**9
    (photos.parent / "huge.tar").write_bytes(entry.tobuf())
    with pytest.raises(UserError, match=r"more than its limit of 1\.0 GB"):
        listed(photos.parent / "huge.tar")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UserError, match=r"needs .* GB in .*cache"):
        listed(packed(photos, "zip"))
    (photos / "train/cat/zeros.png").write_bytes(bytes(10**6))
    monkeypatch.setattr(cache, "MIN_LIMIT", 10**5)
    with pytest.raises(UserError, match="more than its limit"):
        listed(packed(photos, "zip"))
    assert not unpacked_images(photos)


@pytest.mark.parametrize("kind", ["zip", "gztar", "tar"])
def test_an_archive_that_is_cut_short_is_refused(photos, kind):
    path = packed(photos, kind)
    os.truncate(path, path.read_bytes().rindex(b"pets/train/cat/1.png") if kind == "tar" else path.stat().st_size - 9)
    with pytest.raises(UserError, match="cannot be unpacked"):
        listed(path)


def test_two_entries_of_one_name_are_refused(photos):
    with tarfile.open(path := packed(photos, "tar"), "a") as archive:
        archive.add(photos / "test/cat/3.png", "pets/train/cat/1.png")
    with pytest.raises(UserError, match=r"File exists.*cat/1\.png"):
        listed(path)
