"""A user's images, as files, PIL images or arrays, brought to a data set's size and levels."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from datamodules.base import DataError

SUFFIXES = (
    ".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif",
    ".ppm", ".pgm", ".pbm",
)  # fmt: skip
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
CHANNELS = (1, 3, 4)
"""Grey, RGB and RGBA."""


def open_image(path: Path) -> Image.Image:
    # Left to itself, Pillow hands an EPS file to Ghostscript, whatever its name.
    formats = {name for end, name in Image.registered_extensions().items() if end in SUFFIXES}
    with path.open("rb") as file:
        try:
            image = Image.open(file, formats=sorted(formats))
            # The second picture in a camera's JPEG is a preview.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                raise DataError("it holds several frames or pages. Save each as its own image.")
            image.load()
        except UnidentifiedImageError:
            raise DataError(f"it is not an image in any of {', '.join(sorted(formats))}") from None
        except (OSError, SyntaxError) as error:  # the second is Pillow's word for a broken PNG
            raise DataError(f"it is cut off or damaged: {error}") from error
    return image


def as_levels(images: Any, shape: Sequence[int], white: int) -> Tensor:
    """A PIL image, or an array of one or many, as uint8 [images, *shape] from 0 to `white`."""
    if isinstance(images, Image.Image):
        pixels, brightest = _decoded(images)
        stack = np.atleast_3d(pixels)[None]
    else:
        stack = _channels_last(_as_array(images), shape)
        brightest = _brightest(stack, white)
    if not 0 <= stack.min() <= stack.max() <= brightest:
        raise DataError(
            f"its pixels run from {stack.min():g} to {stack.max():g}, and must be from 0 to "
            f"{brightest}. Give them as they are stored, and not standardised."
        )
    if brightest > 255 and 0 < stack.max() < 2**12:
        warnings.warn(
            f"An image's pixels are all under {2**12:,} of {brightest:,}, so it is taken as nearly "
            "black. If it has 8 or 12 bits in a wider type, scale it up or save it with 8.",
            stacklevel=1,
        )
    fitted = np.stack([_fitted(image, brightest, *shape) for image in stack])
    return torch.from_numpy((fitted.clip(0, 1) * white).round().astype(np.uint8))


def _decoded(image: Image.Image) -> tuple[np.ndarray, int]:
    """Upright, as grey, RGB or RGBA, and the value of white."""
    image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):  # `convert` would clip these at 255
        pixels = np.asarray(image)
        return pixels, _brightest(pixels, 255) if image.mode == "F" else 2**16 - 1
    return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB")), 255


def _as_array(images: Any) -> np.ndarray:
    array = images.numpy(force=True) if isinstance(images, Tensor) else np.asarray(images)
    if array.dtype.kind not in "biuf" or not array.size:
        raise DataError(
            "A model of images takes paths, PIL images or arrays of pixels, "
            f"and not this {type(images).__name__}"
        )
    return array


def _brightest(pixels: np.ndarray, white: int) -> int:
    """An array does not say what white is: it is the lowest usual value that holds its pixels."""
    if pixels.dtype == np.uint16:
        return 2**16 - 1
    usual = (1, white) if pixels.dtype.kind in "bf" else (white,)
    return next((value for value in usual if pixels.max() <= value), 255)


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
    image: np.ndarray, brightest: int, channels: int, rows: int, columns: int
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
