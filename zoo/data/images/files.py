"""A user's images, as files, PIL images or arrays, brought to a data set's size and levels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError
from torch import Tensor

from zoo.data.arrays import unmasked
from zoo.data.images.decoding import decoded, opened
from zoo.data.levels import SIXTEEN_BITS, needs_sixteen_bits, reach
from zoo.errors import DataError

SUFFIXES = (
    ".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif",
    ".ppm", ".pgm", ".pbm",
)  # fmt: skip
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
CHANNELS = (1, 3, 4)
"""Grey, RGB and RGBA."""
_DRAFT_PIXELS = 8
"""At least so many decoded pixels lie along each that the model sees."""


def open_image(path: Path) -> Image.Image:
    """The image, not yet decoded: Pillow would then forget its bit depth."""
    # Left to itself, Pillow hands an EPS file to Ghostscript, whatever its name.
    formats = {name for end, name in Image.registered_extensions().items() if end in SUFFIXES}
    content = path.read_bytes()
    with _explained():
        try:
            image = opened(content, sorted(formats))
        except UnidentifiedImageError:
            raise DataError(f"it is not an image in any of {', '.join(sorted(formats))}") from None
        # The second picture in a camera's JPEG is a preview.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise DataError("it holds several frames or pages. Save each as its own image.")
    return image


def drafted(image: Image.Image, side: int) -> Image.Image:
    """Have a large JPEG decoded at 1/2, 1/4 or 1/8 of its size, if it is to be shrunk to `side`.

    Its decoder then skips the high frequencies, which shrinking would remove.
    """
    with _explained():
        draft = image.draft(None, (_DRAFT_PIXELS * side,) * 2)
        if draft and (box := draft[1])[2:] != image.size:  # the last blocks overhang the picture
            return image.resize(image.size, Image.Resampling.BILINEAR, box)
    return image


def as_levels(
    images: object, shape: Sequence[int], white: int, given: float | None = None
) -> Tensor:
    """A PIL image, or an array of one or many, as uint8 [images, *shape] from 0 to `white`.

    `given` is the value of white in the input, where its header states none or a higher one.
    """
    if isinstance(images, Image.Image):
        with _explained():
            pixels, stated, is_negative = decoded(images)
        stack, own = np.atleast_3d(pixels)[None], None
    else:
        stack, own = _channels_last(_as_array(images), shape), white
        stated, is_negative = 255 if stack.dtype == np.uint8 and white == 255 else None, False
    if not np.isfinite(stack).all():
        raise DataError("some of its pixels are masked, NaN or infinite. Fill them in.")
    if stack.min() < 0:
        raise DataError(
            f"its pixels run from {stack.min():g} to {stack.max():g}, and black must be 0. "
            "Give them as they are stored, and not standardised."
        )
    has_alpha = stack.shape[3] == 4 != shape[0]
    peaks = reduce(np.maximum, np.moveaxis(stack, 3, 0)[: 3 if has_alpha else None])
    full = min(filter(None, (stated, given)), default=None) or _evident_white(peaks, own)
    if stack.max() > full:
        if reach(peaks) > 2 * full:
            raise DataError(f"its pixels go up to {peaks.max():g}, and white is to be {full:g}")
        stack = np.minimum(stack, np.float32(full))
    if is_negative:
        stack = np.abs(np.array([full, full, full, 0], np.float32)[: stack.shape[3]] - stack)
    fitted = np.stack([_fitted(image, full, *shape) for image in stack])
    return torch.from_numpy((fitted.clip(0, 1) * white).round().astype(np.uint8))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (OSError, SyntaxError) as error:  # the second is Pillow's word for a broken PNG
        raise DataError(f"it is cut off or damaged: {error}") from error


def _as_array(images: object) -> np.ndarray:
    array = images.numpy(force=True) if isinstance(images, Tensor) else np.asarray(unmasked(images))
    if array.dtype.kind not in "biuf" or not array.size:
        raise DataError(
            "A model of images takes paths, PIL images or arrays of pixels, "
            f"and not this {type(images).__name__}"
        )
    return array


def _evident_white(pixels: np.ndarray, own: int | None) -> int:
    """The value of white where only one is sensible. `own` is the data set's, for an array.

    Floats run from 0 to 1 or to 255, and other arrays have the data set's own levels or 8 bits.
    Values that are just beyond one of those ranges may have overshot it, or be dark in the next.
    """
    kind, top = pixels.dtype.kind, pixels.max()
    if kind == "u" and pixels.itemsize == 2:
        if not top or needs_sixteen_bits(pixels):
            return SIXTEEN_BITS
    elif own or kind == "f" or not top:
        usual = sorted({own or 255, 255, *([1] if kind in "bf" else [])})
        if top <= usual[0]:
            return usual[0]
        for narrower, white in pairwise(usual):
            if narrower < top <= white and reach(pixels) > 2 * narrower:
                return white
    raise DataError(
        f"its pixels are {pixels.dtype.name} and go up to {top:g}, which does not tell what white "
        "is. Give that value as --white (in Python, white=), such as 1, 255, or 4095, 16383 and "
        "65535 for 12, 14 and 16 bits."
    )


def _channels_last(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """As [images, rows, columns, channels]."""
    channels, *size = shape
    given, usual = list(array.shape), (*CHANNELS, channels)
    if array.ndim == 2 and given[1] == np.prod(shape):
        raise DataError(
            f"an array of the shape {given} could be flattened images. Reshape them to "
            f"{[given[0], *shape]}, or give one grey image as {[*given, 1]}."
        )
    if array.ndim == 2:
        return array[None, :, :, None]
    if array.ndim == 3:
        is_grey_stack = channels == 1 and given[1:] == size
        if is_grey_stack or not (given[0] in usual or given[2] in usual):
            return array[..., None]
        array = array[None]
    if array.ndim == 4:
        if array.shape[3] in usual and list(array.shape[1:]) != list(shape):
            return array
        if array.shape[1] in usual:
            return array.transpose(0, 2, 3, 1)
    raise DataError(
        f"an array of the shape {given} is not images. Give [rows, columns], with 1, 3 or 4 "
        "channels first or last, and many along a first axis."
    )


def _fitted(
    image: np.ndarray, brightest: float, channels: int, rows: int, columns: int
) -> np.ndarray:
    """From [any rows, any columns, any channels] to [channels, rows, columns], with white at 1."""
    planes = [image[..., at].astype(np.float32) / brightest for at in range(image.shape[2])]
    if len(planes) == 4 != channels:  # on white, as a viewer shows it
        planes = [1 - (1 - plane) * planes[3] for plane in planes[:3]]
    size, lanczos = (columns, rows), Image.Resampling.LANCZOS
    resized = (Image.fromarray(plane).resize(size, lanczos, reducing_gap=3) for plane in planes)
    small = np.stack([np.asarray(plane) for plane in resized])
    if (len(small), channels) == (3, 1):
        return np.tensordot(LUMA, small, 1)[None]
    if len(small) not in (1, channels):
        raise DataError(f"it has {len(small)} channels, and the model takes {channels}")
    return np.broadcast_to(small, (channels, rows, columns))
