"""A JPEG or PNG without its metadata, for when Pillow refuses the picture over that."""

import io
import struct
import zlib
from contextlib import suppress
from typing import IO

MAX_PROFILE = 64 * 2**20  # bytes, unpacked
Salvage = dict[str, bytes]  # what bears on the picture's looks, under the keys of Pillow's `info`


def without_metadata(file: IO[bytes]) -> tuple[IO[bytes], Salvage] | None:
    """None for any other format."""
    file.seek(0)
    strip = {b"\x89PN": _png, b"\xff\xd8\xff": _jpeg}.get(start := file.read(3))
    if strip is None:
        return None
    bare, salvage = strip(start + file.read())
    return io.BytesIO(bare), salvage


def _png(data: bytes) -> tuple[bytes, Salvage]:
    kept, salvage, start = [data[:8]], {}, 8
    while start + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        chunk, start = data[start : start + length + 12], start + length + 12
        if kind in (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"):
            kept.append(chunk)
        elif kind == b"eXIf":
            salvage["exif"] = chunk[8:-4]
        elif kind == b"iCCP":
            with suppress(zlib.error):
                packed = chunk[8:-4].partition(b"\0")[2][1:]
                salvage["icc_profile"] = zlib.decompressobj().decompress(packed, MAX_PROFILE)
    return b"".join(kept), salvage


def _jpeg(data: bytes) -> tuple[bytes, Salvage]:
    salvage: Salvage = {}
    kept, profile, start = [data[:2]], [], 2
    while start + 4 <= len(data):
        marker, length = struct.unpack_from(">HH", data, start)
        if not 0xFFC0 <= marker <= 0xFFFE or marker == 0xFFDA:  # the scan begins
            break
        segment, start = data[start : start + length + 2], start + length + 2
        body = segment[4:]
        # A whole JFIF or Adobe segment says how the colours are coded.
        if marker < 0xFFE0 or (body.startswith((b"JFIF", b"Adobe")) and len(body) >= 12):
            kept.append(segment)
        elif body.startswith(b"Exif\0\0"):
            salvage.setdefault("exif", body)
        elif body.startswith(b"http://ns.adobe.com/xap/1.0/\0"):
            salvage["xmp"] = body
        elif body.startswith(b"ICC_PROFILE\0"):
            profile.append(body)
    salvage["icc_profile"] = b"".join(part[14:] for part in sorted(profile))
    return b"".join([*kept, data[start:]]), salvage
