"""Colours and intensities, whose full scale differs between files: 1, 255, 65,535 or another."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from zoo.data.levels import SIXTEEN_BITS, needs_sixteen_bits, reach
from zoo.errors import DataError

INTENSITIES = ("remission", "intensity", "reflectance", "reflectivity", "scalar_intensity", "i")
_COLOUR = re.compile(r"(diffuse_)?(red|green|blue)|[rgb]|(colou?rs?|rgb)\[\d\]")
_NARROW_SCALES = (1, 255, 1023, 4095)
_PLAINLY_WIDER = 8


class Range(NamedTuple):
    """Of a *band*: one intensity, or all colours, which share their scale."""

    full: float
    """The full scale, or 0 where the file leaves it open."""
    reach: float
    """The largest value but for strays. It is 0 where no scale could matter."""

    def __str__(self) -> str:
        return (
            f"from 0 to {self.full:g}" if self.full else f"of an open range, up to {self.reach:g}"
        )

    def given(self, full_scale: float | None) -> "Range":
        return self if self.full or not full_scale else Range(full_scale, self.reach)


def bands_of(columns: Sequence[str]) -> dict[str, list[int]]:
    """Where each band is among the columns of features."""
    bands: dict[str, list[int]] = {}
    for index, name in enumerate(map(str.lower, columns)):
        if name in INTENSITIES or _COLOUR.fullmatch(name):
            bands.setdefault(name if name in INTENSITIES else "colour", []).append(index)
    return bands


def ranges_of(
    x: np.ndarray, columns: Sequence[str], stored: Mapping[str, np.ndarray]
) -> list[Range]:
    """Each band's, of the features `x`. `stored` has the attributes, in the file's own types."""
    of_bytes = {name.lower() for name, values in stored.items() if values.dtype == np.uint8}
    return [
        _range(x[:, band], all(columns[i].lower().partition("[")[0] in of_bytes for i in band))
        for band in bands_of(columns).values()
    ]


def _range(values: np.ndarray, is_bytes: bool) -> Range:
    peaks = values.max(1)
    if values.min() < 0 or not peaks.any():  # decibels, or a field that was never filled
        return Range(0, 0)
    top = reach(peaks) or float(peaks.max())
    if is_bytes:
        return Range(255, top)
    if (values % 1).any():
        return Range(1 if peaks.max() <= 1 else 0, top)
    return Range(SIXTEEN_BITS if needs_sixteen_bits(peaks) else 0, top)


def may_share_a_scale(ranges: Sequence[Range]) -> bool:
    """Whether nothing says that they differ. Then it does not matter what that scale is."""
    telling = [one for one in ranges if one.reach]
    stated, sizes = {one.full for one in telling} - {0}, [one.full or one.reach for one in telling]
    if len(stated) > 1 or (255 in stated and max(sizes) > 255):
        return False
    return not sizes or not any(
        min(sizes) <= narrow < max(sizes) / _PLAINLY_WIDER for narrow in _NARROW_SCALES
    )


def on_one_scale(
    paths: Sequence[Path],
    ranges: np.ndarray,
    columns: Sequence[str],
    full_scale: float | None,
    trained: Mapping[str, Sequence[float]] | None = None,
) -> tuple[np.ndarray, dict[str, Range]]:
    """Factors `[files, columns]` that bring all files to one scale, and each band's range then.

    `ranges` is `[files, bands, 2]`, and `full_scale` is that of the files which leave it open.
    The scale is that of a model's `trained` ranges, where they are given.
    """
    factors, common = np.ones((len(paths), len(columns))), {}
    for (name, band), rows in zip(bands_of(columns).items(), ranges.swapaxes(0, 1), strict=True):
        own = {at: Range(*row).given(full_scale) for at, row in enumerate(rows.tolist()) if row[1]}
        full = max((one.full for one in own.values()), default=0)
        if all(one.full for one in own.values()):
            for at, one in own.items():
                factors[at, band] = full / one.full
        elif not may_share_a_scale(list(own.values())):
            low, *_, high = sorted(own, key=lambda at: own[at].full or own[at].reach)
            raise DataError(
                f"The files seem to differ in their scale of {name}: {paths[low]} has values "
                f"{own[low]}, and {paths[high]} {own[high]}. Set full_scale to the value of full "
                f"{name} in the files that leave it open, such as 255, 4095 or 65535."
            )
        top = float(max((one.reach * factors[at, band[0]] for at, one in own.items()), default=0))
        common[name] = Range(full if full_scale or top <= full else 0, top)
        if trained and name in trained:
            found, common[name] = common[name], Range(*trained[name])
            if found.full and common[name].full:
                factors[:, band] *= common[name].full / found.full
            elif not may_share_a_scale([found, common[name]]):
                raise DataError(
                    f"The model was trained on values of {name} {common[name]}, and these files "
                    f"have them {found}. Set full_scale, in training too, or rescale the files."
                )
    return factors, common


def require_full_scale(full_scale: float | None) -> float | None:
    if full_scale is not None and not 0 < full_scale < np.inf:
        raise DataError(f"full_scale must be positive, not {full_scale}")
    return full_scale
