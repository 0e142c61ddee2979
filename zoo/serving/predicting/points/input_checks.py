"""Warnings that an input is plainly unlike a model's training data."""

import warnings
from collections import Counter
from collections.abc import Sequence

import numpy as np

from zoo.data.points.scan_preparation import spacing
from zoo.serving.predicting.points.sources import Source

_REPEATS = 3
_SPACING_FACTOR = 5


class InputChecks:
    """Each kind is told for a few files only: a sequence has thousands that are all alike."""

    def __init__(self) -> None:
        self._told: Counter[str] = Counter()

    def tell(self, kind: str, source: Source, message: str) -> None:
        self._told[kind] += 1
        if self._told[kind] <= _REPEATS:
            last = " (Not repeated for further files.)" * (self._told[kind] == _REPEATS)
            warnings.warn(f"{source.path}: {message}{last}", stacklevel=2)

    def about_spacing(self, source: Source, pos: np.ndarray, usual: float, unit: str) -> None:
        own = spacing(pos)
        if usual and not usual / _SPACING_FACTOR < own < usual * _SPACING_FACTOR:
            self.tell(
                "spacing",
                source,
                f"its points are about {own:.2g} apart, and the training data's {usual:.2g}"
                f"{unit}. For another unit, give the factor as --scale (0.001 "
                "from millimetres to metres). For another density, fine-tune the model.",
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
