"""An image file gives the picture that a viewer shows."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms

from ensemblab.sources.images import UnreadableError, find_images, load_image

RED, GREEN, BLUE, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)
CORNERS = np.array([[RED, GREEN], [BLUE, WHITE]], np.uint8)
PICTURE = CORNERS.repeat(32, axis=0).repeat(32, axis=1)
# How a camera stores PICTURE under each EXIF orientation, from the standard's table of where row 0 and column 0 are.
STORED = {
    1: PICTURE,
    2: PICTURE[:, ::-1],
    3: PICTURE[::-1, ::-1],
    4: PICTURE[::-1],
    5: PICTURE.transpose(1, 0, 2),
    6: PICTURE.transpose(1, 0, 2)[::-1],
    7: PICTURE.transpose(1, 0, 2)[::-1, ::-1],
    8: PICTURE.transpose(1, 0, 2)[:, ::-1],
}


def corners(path):
    return load_image(path, (16, 16, 3))[3::9, 3::9].astype(int)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_orientation_is_applied_once(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(STORED[orientation].copy()).save(path := tmp_path / f"a.{suffix}", exif=exif)
    np.testing.assert_allclose(corners(path), CORNERS, atol=16)


@pytest.mark.parametrize(
    ("mode", "name"),
    [("P", "a.png"), ("P", "a.gif"), ("RGBA", "a.png"), ("CMYK", "a.jpg"), ("CMYK", "a.tiff"), ("RGB", "é b.BMP")],
)
def test_colours_survive_every_mode(tmp_path, mode, name):
    Image.fromarray(PICTURE).convert(mode).save(tmp_path / name)
    np.testing.assert_allclose(corners(tmp_path / name), CORNERS, atol=8)


@pytest.mark.parametrize(("name", "dtype"), [("a.png", "<u2"), ("a.tif", "<u2"), ("a.tif", ">u2"), ("a.pgm", "<i4")])
def test_sixteen_bits_are_scaled_and_not_clipped(tmp_path, name, dtype):
    Image.fromarray(np.full((8, 8), 100 * 257, dtype)).save(tmp_path / name)
    assert (load_image(tmp_path / name, (8, 8, 3)) == 100).all()


@pytest.mark.parametrize(
    ("mode", "colour", "options", "shown"),
    [
        ("RGBA", (255, 0, 0, 0), {}, WHITE),
        ("RGBA", (0, 0, 0, 51), {}, (204, 204, 204)),
        ("LA", (0, 51), {}, (204, 204, 204)),
        ("P", 0, {"transparency": 0}, WHITE),
        ("L", 77, {}, (77, 77, 77)),
        ("1", 1, {}, WHITE),
    ],
)
def test_transparency_is_white_and_grey_is_repeated(tmp_path, mode, colour, options, shown):
    Image.new(mode, (8, 8), colour).save(tmp_path / "a.png", **options)
    assert (load_image(tmp_path / "a.png", (8, 8, 3)) == shown).all()


def test_a_colour_profile_is_honoured_and_a_damaged_one_ignored(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    for profile, shown in ((swapped, BLUE), (b"nonsense", RED)):
        Image.new("RGB", (8, 8), RED).save(tmp_path / "a.png", icc_profile=profile)
        np.testing.assert_allclose(load_image(tmp_path / "a.png", (8, 8, 3))[0, 0].astype(int), shown, atol=2)


def test_a_wide_image_is_cut_to_its_centre_and_not_squeezed(tmp_path):
    wide = np.zeros((40, 120, 3), np.uint8)
    wide[:, 30:90] = GREEN
    Image.fromarray(wide).save(path := tmp_path / "a.png")
    assert (load_image(path, (10, 10, 3)) == GREEN).all()
    assert (load_image(path, (10, 8, 1)) == np.full((10, 8, 1), 150)).all()  # BT.601: 0.587 × 255


def test_an_image_of_the_stored_size_is_not_altered(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
    Image.fromarray(noise).save(tmp_path / "a.png")
    np.testing.assert_array_equal(load_image(tmp_path / "a.png", (12, 20, 3)), noise)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp", "gif"])
def test_a_truncated_file_is_refused_by_name(tmp_path, suffix):
    path = tmp_path / f"cut.{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(UnreadableError, match=f"cut.{suffix}: "):
        load_image(path, (8, 8, 3))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("a.jpg", b"", "empty"), ("a.jpg", b"<html>", "not an image"), ("a.DCM", b"0000DICM", "Convert it")],
)
def test_a_file_that_is_no_readable_image_says_why(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UnreadableError, match=f"{name}: .*{cause}"):
        load_image(tmp_path / name, (8, 8, 3))


def test_float_pixels_are_refused(tmp_path):
    Image.fromarray(np.full((8, 8), 0.5, np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(UnreadableError, match="floats"):
        load_image(tmp_path / "a.tif", (8, 8, 3))


@pytest.mark.parametrize("side", [9_000, 50_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    Image.new("RGB", (1, 1)).save(stream := io.BytesIO(), "BMP")
    header = bytearray(stream.getvalue())
    struct.pack_into("<ii", header, 18, side, side)
    (tmp_path / "a.bmp").write_bytes(header)
    with pytest.raises(UnreadableError, match="limit of 80,000,000 pixels"):
        load_image(tmp_path / "a.bmp", (8, 8, 3))


def test_finding_images_goes_into_folders_and_skips_clutter(tmp_path):
    images = ["a/deep/x.JPG", "a/é y.webp", "b.png", "phone.heic"]
    for name in [*images, "a/._x.JPG", ".cache/x.png", "__MACOSX/a/x.png", "a/Thumbs.db", "a/notes.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert find_images(tmp_path) == [tmp_path / name for name in images]


def test_a_link_back_to_a_parent_folder_is_refused(tmp_path):
    (tmp_path / "again").symlink_to(tmp_path)
    with pytest.raises(UnreadableError, match="again is a link"):
        find_images(tmp_path)


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK"])
def test_an_uncompressed_tiff_is_turned_upright(tmp_path, mode):
    upright = Image.fromarray(np.arange(96, dtype=np.uint8).reshape(12, 8) * 2).convert(mode)
    upright.save(tmp_path / "upright.tif")
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.tif", tiffinfo={274: 6})
    np.testing.assert_array_equal(*(load_image(tmp_path / f"{name}.tif", (12, 8, 3)) for name in ("upright", "turned")))


def test_a_16_bit_tiff_in_which_zero_is_white_is_no_negative(tmp_path):
    Image.fromarray(np.zeros((8, 8), np.uint16)).save(tmp_path / "film.tif", tiffinfo={262: 0})
    assert load_image(tmp_path / "film.tif", (8, 8, 1)).min() == 255
