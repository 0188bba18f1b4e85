"""Image files as phones, editors and instruments write them."""

import io
import struct
import sys
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms

from ensemblab.sources.images import UnreadableError, load_image
from test_sources_images import BLUE, CORNERS, PICTURE, RED, STORED, corners

HEIC = Path(__file__).parent / "fixtures" / "turned.heic"  # STORED[6], with that orientation


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "image").write_bytes(content)
        return tmp_path / "image"

    return save


def encoded(pixels, kind, **options):
    Image.fromarray(pixels.copy()).save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def exif_with_text_for_resolution(text):
    entries = [(0x0112, 3, 1, b"\6\0\0\0"), (0x011A, 2, len(text) + 1, text), (0x0128, 3, 1, b"\2\0\0\0")]
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0\x08\0\0\0\3\0" + table + bytes(4)


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def chunk(kind, body, damage=0):
    return struct.pack(">I4s", len(body), kind) + body + struct.pack(">I", zlib.crc32(kind + body) ^ damage)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("text", [b"72", b"7", b""])
def test_exif_of_the_wrong_types_still_turns_the_picture(saved, kind, text):
    file = encoded(STORED[6], kind, exif=exif_with_text_for_resolution(text))
    np.testing.assert_allclose(corners(saved(file)), CORNERS, atol=16)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_that_is_nonsense_is_ignored(saved, kind):
    np.testing.assert_allclose(corners(saved(encoded(PICTURE, kind, exif=b"Exif\0\0nonsense"))), CORNERS, atol=16)


@pytest.mark.parametrize(
    "broken",
    [segment(0xE2, b"ICC_PROFILE\0"), segment(0xED, b"Photoshop 3.0\08BIM\4\4"), segment(0xEE, b"Adobe")],
    ids=["profile", "photoshop", "adobe"],
)
def test_a_broken_jpeg_segment_costs_neither_the_picture_nor_its_orientation(saved, broken):
    file = encoded(STORED[6], "JPEG", exif=exif_with_text_for_resolution(b"72"))
    np.testing.assert_allclose(corners(saved(file[:2] + broken + file[2:])), CORNERS, atol=16)


@pytest.mark.parametrize("place", [33, -12], ids=["before the pixels", "after them"])
@pytest.mark.parametrize(
    "extra",
    [chunk(b"zTXt", b"note\0\0" + zlib.compress(bytes(3 << 20))), chunk(b"tEXt", b"a\0b", 1), chunk(b"pHYs", b"\0")],
    ids=["long text", "wrong checksum", "short resolution"],
)
def test_a_png_chunk_that_pillow_refuses_costs_no_picture(saved, place, extra):
    file = encoded(STORED[6], "PNG", exif=exif_with_text_for_resolution(b"72"))
    np.testing.assert_array_equal(corners(saved(file[:place] + extra + file[place:])), CORNERS)


def test_a_large_colour_profile_is_honoured(saved):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    file = encoded(np.full((8, 8, 3), RED, np.uint8), "PNG", icc_profile=swapped + bytes(1_200_000))
    np.testing.assert_allclose(load_image(saved(file), (8, 8, 3))[0, 0].astype(int), BLUE, atol=2)


def test_a_tiff_with_text_for_its_resolution_is_read(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", STORED[6], resolutionunit=3, extratags=[(274, 3, 1, 6)])
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages.first.tags["XResolution"].overwrite("72", dtype=2)
    np.testing.assert_array_equal(corners(path), CORNERS)


def test_avif_is_read(saved):
    np.testing.assert_allclose(corners(saved(encoded(PICTURE, "AVIF", quality=95))), CORNERS, atol=16)


def test_a_phones_heic_is_read_upright(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    np.testing.assert_allclose(corners(HEIC), CORNERS, atol=16)
    (path := tmp_path / "IMG_1.HEIC").write_bytes(HEIC.read_bytes()[:-40])
    with pytest.raises(UnreadableError, match=r"IMG_1\.HEIC: "):
        corners(path)


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "cause"),
    [
        ((8, 8, 8), "u2", {"photometric": "minisblack", "planarconfig": "contig"}, "it has 8 bands"),
        ((8, 8, 8), "u1", {"photometric": "minisblack", "planarconfig": "separate"}, "it has 8 bands"),
        ((8, 8, 2), "f4", {"photometric": "minisblack", "planarconfig": "contig"}, "it has 2 bands"),
        ((8, 8, 3), "f4", {"photometric": "rgb"}, "floats.*`intensity`"),
        ((8, 8), "f8", {}, "floats.*`intensity`"),
        ((8, 8), "f2", {"bigtiff": True}, "floats.*`intensity`"),
        ((8, 8), "c8", {}, "complex64"),
    ],
)
def test_a_scientific_tiff_that_is_not_read_is_not_called_damaged(tmp_path, shape, dtype, options, cause):
    tifffile.imwrite(tmp_path / "a.tif", np.ones(shape, dtype), **options)
    with pytest.raises(UnreadableError, match=cause):
        load_image(tmp_path / "a.tif", (8, 8, 3))


@pytest.mark.parametrize("compression", [None, "lzw"])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_a_cut_tiff_is_refused(tmp_path, compression, dtype):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3)).astype(dtype)
    tifffile.imwrite(path := tmp_path / "a.tif", noise, compression=compression, rowsperstrip=8)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(UnreadableError, match="cut short"):
        load_image(path, (8, 8, 3), intensity=(0, 255))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("u2", {"photometric": "rgb", "compression": "lzw"}),
        (">u2", {"photometric": "minisblack", "planarconfig": "contig"}),
        ("i2", {"photometric": "rgb", "planarconfig": "separate"}),
        ("f4", {"photometric": "rgb", "tile": (16, 16)}),
        ("u2", None),
    ],
)
def test_deep_colour_keeps_its_low_bits_and_its_orientation(tmp_path, dtype, options):
    values = (STORED[6].astype(int) + 100).astype(dtype, order="C")
    if options is None:
        file = imagecodecs.png_encode(values)
        exif = chunk(b"eXIf", exif_with_text_for_resolution(b"72")[6:])
        (tmp_path / "a").write_bytes(file[:33] + exif + file[33:])
    else:
        values = values.transpose(2, 0, 1) if "separate" in options.values() else values
        tifffile.imwrite(tmp_path / "a", values, extratags=[(274, 3, 1, 6)], **options)
    np.testing.assert_array_equal(load_image(tmp_path / "a", (64, 64, 3), intensity=(100, 355)), PICTURE)


def test_a_window_clips_and_missing_values_are_black_and_transparent_ones_white(saved, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.array([[np.nan, -9, -1, -0.6, 1, np.inf]], np.float32))
    assert load_image(tmp_path / "a.tif", (1, 6, 1), intensity=(-1, 1)).ravel().tolist() == [0, 0, 0, 51, 255, 255]
    file = saved(imagecodecs.png_encode(np.array([[[20, 65_535], [20, 0]]], np.uint16)))
    assert load_image(file, (1, 2, 1), intensity=(0, 100)).ravel().tolist() == [51, 255]


def test_uncompressed_planes_of_16_bits_are_not_scrambled(tmp_path):
    planes = PICTURE.transpose(2, 0, 1).astype(np.uint16) << 8
    tifffile.imwrite(tmp_path / "a.tif", planes, photometric="rgb", planarconfig="separate")
    np.testing.assert_array_equal(load_image(tmp_path / "a.tif", (64, 64, 3)), PICTURE)


def test_premultiplied_alpha_is_not_applied_twice(tmp_path):
    fifth_of_red = np.full((8, 8, 4), (13_107, 0, 0, 13_107), np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", fifth_of_red, photometric="rgb", extrasamples=["assocalpha"])
    assert (load_image(tmp_path / "a.tif", (8, 8, 3), intensity=(0, 65_535)) == (255, 204, 204)).all()
