"""Warnings and refusals of input that is plainly unlike a model's training data."""

import warnings
from collections import Counter
from collections.abc import Sequence

import numpy as np

from zoo.data.points.scan_preparation import spacing
from zoo.errors import DataError
from zoo.serving.predicting.points.sources import Source

_REPEATS = 3
_SPACING_FACTOR = 5
_UNITS = (
    (300, np.inf, 0.001, "millimetres"),
    (50, 300, 0.01, "centimetres"),
    (0, 1 / 300, 1000, "kilometres"),
)
"""Ranges of a scan's spacing over the usual that no density explains, and the scale that would."""
_UNIT_POINTS = 300
"""Fewer points than this may be as far apart in any unit."""
_SENSOR_POINTS = 4000
_STANDING = 3
"""A scan this many times as high as it is wide lies on its side."""


class InputChecks:
    """Each kind is told for a few files only: a sequence has thousands that are all alike."""

    def __init__(self) -> None:
        self._told: Counter[str] = Counter()

    def tell(self, kind: str, source: Source, message: str) -> None:
        self._told[kind] += 1
        if self._told[kind] <= _REPEATS:
            last = " (Not repeated for further files.)" * (self._told[kind] == _REPEATS)
            warnings.warn(f"{source.path}: {message}{last}", stacklevel=2)

    def about_spacing(
        self, source: Source, pos: np.ndarray, usual: float, unit: str, has_scale: bool
    ) -> None:
        """Refuse another unit, unless the user has given a scale. Warn of another density."""
        own, may_refuse = spacing(pos), usual and not has_scale and len(pos) >= _UNIT_POINTS
        for low, high, scale, name in _UNITS:
            if may_refuse and low < own / usual <= high:
                size = np.diff(np.quantile(pos, [0.01, 0.99], axis=0), axis=0).max()
                raise DataError(
                    f"{source.path} seems to be in {name if unit else 'another unit'}: it is "
                    f"{size:,.6g} across, with points about {own:.2g} apart, and the training "
                    f"data's are {usual:.2g}{unit} apart. Give --scale {scale:g}, which makes it "
                    f"{size * scale:,.3g}{unit} across, or --scale 1 to take it as it is."
                )
        if usual and not usual / _SPACING_FACTOR < own < usual * _SPACING_FACTOR:
            self.tell(
                "spacing",
                source,
                f"its points are about {own:.2g} apart, and the training data's {usual:.2g}"
                f"{unit}. For another unit, give the factor as --scale (0.001 "
                "from millimetres to metres). For another density, fine-tune the model.",
            )

    def about_up(self, source: Source, pos: np.ndarray, up: str) -> None:
        """A street is far wider than high. `pos` has the file's axis `up` last."""
        spans = np.subtract(*np.quantile(pos, [0.9, 0.1], axis=0))
        if spans[2] > _STANDING * spans.min():
            flat = "xyz"[("xyz".index(up) + 1 + spans.argmin()) % 3]
            self.tell(
                "up",
                source,
                f"it seems to lie on its side: most of its points are within {spans.min():.3g} m "
                f"along {flat}, and {spans[2]:.3g} m along {up}, which is taken to be up. "
                f"Give --up {flat}.",
            )

    def about_feature(
        self, source: Source, name: str, values: np.ndarray, usual: Sequence[float], limit: float
    ) -> None:
        """`usual` is the training mean and deviation, and `limit` a shift in those deviations."""
        if not usual[1]:  # it was constant, and the model ignores it
            return
        mean, std = values.mean(dtype=float), values.std(dtype=float)
        shift, width = abs(mean - usual[0]) / usual[1], std / usual[1]
        if shift > limit or width > 10 or (width < 0.1 and shift > 0.5):
            mend = f"If it has another scale, give a divisor: --features {name}=FIELD/255."
            if name in ("height", "range"):
                mend = "Check --up, --scale and --sensor."
            self.tell(
                f"feature {name}",
                source,
                f"its {name} is {mean:.3g} ± {std:.2g}, and the training data's "
                f"{usual[0]:.3g} ± {usual[1]:.2g}. {mend}",
            )


def sensor_elsewhere(pos: np.ndarray) -> np.ndarray | None:
    """Return about where in plan a lidar stood, if that is plainly not the origin.

    Its points thin out with their distance. On KITTI's scans, whole or cut, this tells 5 m from 0.
    """
    from scipy.spatial import cKDTree

    if len(pos) < _SENSOR_POINTS:
        return None
    pos = pos[np.random.default_rng(0).choice(len(pos), _SENSOR_POINTS, replace=False)]
    gaps, middle = cKDTree(pos).query(pos, 8)[0][:, -1], np.median(pos[:, :2], axis=0)
    distances = [np.hypot(*(pos[:, :2] - place).T) + 1 for place in (0, middle)]
    with np.errstate(all="ignore"):  # equal gaps have no correlation
        from_origin, from_middle = np.corrcoef(np.log([gaps + 1e-6, *distances]))[0, 1:]
    return middle if from_middle > max(from_origin + 0.06, 0.6) else None
