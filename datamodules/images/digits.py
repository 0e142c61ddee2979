"""The handwritten digits that come with scikit-learn."""

from typing import Any

import torch

from zoo.data.images.base import Images
from zoo.data.in_memory import Source, check_test_fraction
from zoo.data.splitting import Split


class Digits(Images):
    """1,797 grey images of 8 by 8 pixels, in ten classes. They need no download.

    Args:
        test_fraction: Share of the images that is held out for testing.
        split: By default "random", the split of the published scores.
    """

    white = 16

    def __init__(
        self, test_fraction: float = 0.2, *, split: Split = "random", **kwargs: Any
    ) -> None:
        super().__init__(split=split, **kwargs)
        self.test_fraction = check_test_fraction(test_fraction)

    def read(self) -> Source:
        from sklearn.datasets import load_digits

        digits = load_digits()
        x = torch.tensor(digits.images, dtype=torch.uint8)[:, None]
        y = torch.tensor(digits.target, dtype=torch.int64)
        train, test = self.split_off_test(len(x), self.test_fraction, classes=y)
        return Source(x, y, train, test, class_names=tuple("0123456789"), target_name="digit")
