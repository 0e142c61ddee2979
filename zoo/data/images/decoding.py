"""The values that an image file stores, and what its header says of them.

Pillow keeps only the upper byte of 16-bit colour, and knows TIFFs in which zero is white only up to
8 bits.
"""

import io
import re
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

_MAX_SAMPLE_VALUE = 281
_SENSOR_WHITES = tuple(2**bits - 1 for bits in range(8, 16))
_ZERO_IS_WHITE = "zero is white"
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA|[RGBA]);16([BLN])")


class Pixels(NamedTuple):
    values: np.ndarray
    """Upright, as grey, RGB or RGBA."""
    white: int | None
    """The full scale, if the header states it. A 16-bit type alone does not."""
    is_negative: bool = False
    """Whether zero is white, and the full scale black."""


def opened(content: bytes, formats: list[str]) -> Image.Image:
    """The image, not yet decoded."""
    positive = _with_black_at_zero(content)
    image = Image.open(io.BytesIO(positive or content), formats=formats)
    image.info[_ZERO_IS_WHITE] = positive is not None
    return image


def decoded(image: Image.Image) -> Pixels:
    tags, maxval = getattr(image, "tag_v2", {}), _maxval(image)
    is_grey_and_deep = image.mode == "F" or image.mode.startswith("I")
    is_negative = bool(image.info.get(_ZERO_IS_WHITE)) or (
        is_grey_and_deep and tags.get(PHOTOMETRIC_INTERPRETATION) == 0
    )
    if is_grey_and_deep:  # `convert` would clip these at 255
        values = np.asarray(ImageOps.exif_transpose(image))
        if image.format == "PPM" and image.mode == "I":  # Pillow stretches maxval to 65,535
            values = (values * ((maxval or 65535) / 65535)).round().astype(np.uint16)
    elif (colour := _deep_colour(image, maxval)) is not None:
        values = colour
    else:
        image = ImageOps.exif_transpose(image)
        mode = "RGBA" if image.has_transparency_data else "RGB"
        return Pixels(np.asarray(image.convert(mode)), 255, is_negative)
    return Pixels(values, _stated_white(tags, maxval), is_negative)


def _stated_white(tags: Mapping[int, Any], maxval: int | None) -> int | None:
    if maxval:
        return maxval if maxval < 65535 else None
    # Cameras put their depth in MaxSampleValue, and other writers the image's largest pixel.
    stated = 2 ** max(tags.get(BITSPERSAMPLE, [16])) - 1, np.max(tags.get(_MAX_SAMPLE_VALUE, 0))
    return next((int(white) for white in stated if white in _SENSOR_WHITES), None)


def _maxval(image: Any) -> int | None:
    """Of a PGM or PPM file, unless Pillow reads it raw, as it does for 255 and for grey 65,535."""
    if image.format == "PPM" and image.tile and image.tile[0][0] != "raw" and image.mode != "1":
        return image.tile[0][3][-1]
    return None


def _deep_colour(image: Any, maxval: int | None) -> np.ndarray | None:
    """16-bit colour from two passes, one for each byte. None for others, or once it is decoded."""
    tiles = [_with_depth(image, tile, maxval) for tile in getattr(image, "tile", ())]
    if not tiles or not (found := _DEEP_COLOUR.fullmatch(_raw_mode(tiles[0]))):
        return None

    def read(old: str, new: str) -> np.ndarray:
        again: Any = Image.open(image.fp, formats=[image.format])
        again.seek(image.tell())
        again.tile = [_with_raw_mode(t, re.sub(old, new, _raw_mode(t))) for t in tiles]
        return np.asarray(ImageOps.exif_transpose(again))

    if found[1] == "LA":  # its four bytes fit an RGBA pixel
        return read(".+", "RGBA").view(">u2")[..., [0, 0, 0, 1]]
    order = {"B": ">", "L": "<", "N": "="}[found[2]]
    return np.stack([read(".$", "B"), read(".$", "L")], -1).view(f"{order}u2")[..., 0]


def _with_depth(image: Any, tile: Any, maxval: int | None) -> Any:
    """Pillow's tile, with a raw mode that names 16 bits where the file has them."""
    if tile[0] == "ppm" and maxval and maxval > 255:
        return tile._replace(codec_name="raw", args=f"{image.mode};16B")
    is_plane = image.format == "TIFF" and _raw_mode(tile) in ("R", "G", "B", "A")
    if is_plane and 16 in image.tag_v2[BITSPERSAMPLE]:
        order = "B" if image.tag_v2.prefix == b"MM" else "L"
        return _with_raw_mode(tile, f"{_raw_mode(tile)};16{order}")
    return tile


def _raw_mode(tile: Any) -> str:
    return str(tile[3][0] if isinstance(tile[3], tuple) else tile[3])


def _with_raw_mode(tile: Any, mode: str) -> Any:
    return tile._replace(args=(mode, *tile[3][1:]) if isinstance(tile[3], tuple) else mode)


def _with_black_at_zero(content: bytes) -> bytes | None:
    """A TIFF whose first page says that zero is white, with that tag turned. None for others."""
    if not (order := {b"II": "<", b"MM": ">"}.get(content[:2])):
        return None
    try:
        is_big = struct.unpack_from(f"{order}H", content, 2) == (43,)  # BigTIFF
        word, count = (struct.Struct(order + kind) for kind in ("QQ" if is_big else "IH"))
        (start,) = word.unpack_from(content, word.size)
        entry = struct.Struct(f"{order}HH{word.format[1]}H{word.size - 2}x")
        for number in range(count.unpack_from(content, start)[0]):
            at = start + count.size + number * entry.size
            tag, kind, values, first = entry.unpack_from(content, at)
            if (tag, kind, first) == (PHOTOMETRIC_INTERPRETATION, 3, 0):  # 3 is a short
                return content[:at] + entry.pack(tag, kind, values, 1) + content[at + entry.size :]
    except (struct.error, OverflowError):
        pass  # Pillow says what is wrong with it
    return None
