"""The handwritten digits that come with scikit-learn."""

from typing import Any

import torch

from zoo.data.images.base import Images
from zoo.data.in_memory import Source, check_test_fraction
from zoo.data.splitting import Split


class Digits(Images):
    """1,797 grey images of 8 by 8 pixels, in ten classes. They need no download.

    A batch is `(x, y)`, with standardised images `[n, 1, 8, 8]` in the "grid" view and flattened
    ones in the "vector" view. In the "points" view it is a PyG `Batch` with a point for each pixel.

    Args:
        test_fraction: Share of the images that is held out for testing.
        split: How samples are held out. By default "random", the split of the published scores.

    Example:
        ```python
        x, y = next(iter(Digits(view="vector").train_dataloader()))  # [128, 64] and [128]
        ```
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
