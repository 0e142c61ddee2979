"""CIFAR-10, in the Python layout that torchvision downloads and in the binary layout."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from datamodules.download import fetch, unpack
from zoo.data.base import Splits
from zoo.data.images.base import Images, crop_and_flip
from zoo.data.images.whitening import Whitening
from zoo.data.in_memory import Source
from zoo.data.pickles import Record, unpickle
from zoo.data.splitting import Split
from zoo.data.steps import Samples, Step
from zoo.errors import DataError

CLASSES = (
    "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck",
)  # fmt: skip
BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
SUFFIXES = {"cifar-10-batches-bin": ".bin", "cifar-10-batches-py": ""}
IMAGES_IN_BATCH = 10_000
PIXELS = 3 * 32 * 32
MEND = "Copy or unpack the data set again, or delete its folder to have it downloaded."


class CIFAR10(Images):
    """50,000 training and 10,000 test images of 32 by 32 pixels. Caps keep the first in the files.

    A batch is `(x, y)`, with standardised images `[n, 3, 32, 32]` in the "grid" view and flattened
    ones in the "vector" view. In the "points" view it is a PyG `Batch` with a point for each pixel.

    Args:
        augment: Crop training images at random, after padding by 4 with black, and mirror half of
            them. "reflect" pads by 2 with the image's reflection, which adds no false edges.
        download: Download the data set (163 MB) if it is not under `root`.
        mirror: Follow each training image by its mirror image, which doubles them after the cap.
        zca: Whiten the images in place of standardising them, with this added to the eigenvalues.
        uncapped_statistics: Take the statistics from the whole training part. An image is then the
            same under any cap, so a larger one reuses a Gram store's tiles.
        split: How samples are held out. By default "random", the split of the published scores.

    Example:
        ```python
        data = CIFAR10(max_train_samples=5000, batch_size=64)
        ```
    """

    def __init__(
        self,
        augment: bool | Literal["reflect"] = False,
        download: bool = True,
        mirror: bool = False,
        zca: float | None = None,
        uncapped_statistics: bool = False,
        *,
        split: Split = "random",
        **kwargs: Any,
    ) -> None:
        super().__init__(split=split, **kwargs)
        if zca is not None and not 0 < zca < math.inf:
            raise DataError(f"zca must be positive, such as 1e-4, not {zca}")
        self.augment, self.download, self.mirror = augment, download, mirror
        self.zca, self.uncapped_statistics = zca, uncapped_statistics

    def load(self) -> Splits:
        splits = super().load()
        if not self.mirror or self.view == "points":  # points are made from the grid view
            return splits
        augmented = splits.augmented and _with_mirror_images(splits.augmented)
        return replace(splits, train=_with_mirror_images(splits.train), augmented=augmented)

    def standardisation(self, x: Tensor, rows: Tensor) -> list[Step]:
        if self.uncapped_statistics and (self.max_train_samples or self.train_subset):
            uncapped = self.without_subset()
            uncapped.max_train_samples = None
            return uncapped.standardisation(x, uncapped.training_rows(self.source)[0])
        if self.zca:
            return [Whitening.fitted(x, rows, self.zca)]
        return super().standardisation(x, rows)

    def prepare_data(self) -> None:
        if self.is_read or self._find():
            return
        archive = self.root / "cifar-10-python.tar.gz"
        if not (self.download or archive.is_file()):
            raise DataError(
                f"{self.root} holds neither {' nor '.join(SUFFIXES)}. "
                "Pass the folder that does as --data.root, or pass --data.download true."
            )
        from torchvision.datasets import CIFAR10 as Official

        if not archive.is_file():
            fetch(Official.url, archive, Official.tgz_md5)
        unpack(archive, self.root / Official.base_folder, Official.tgz_md5)

    def read(self) -> Source:
        files = self._find()
        if not files:
            raise DataError(f"{self.root} holds no files of CIFAR-10. {MEND}")
        images, labels = zip(*map(_read_batch, files), strict=True)
        counts = list(map(len, labels))
        # A file cut between two images reads well: only the others' sizes give it away.
        full = max(counts[:-1])
        if IMAGES_IN_BATCH in counts:
            full = IMAGES_IN_BATCH
        for file, count in zip(files, counts, strict=True):
            if count < full and (file != files[-1] or full == IMAGES_IN_BATCH):
                raise DataError(f"{file} is cut off: it has {count:,} of {full:,} images. {MEND}")
        x = torch.from_numpy(np.concatenate(images)).reshape(-1, 3, 32, 32)
        y = torch.from_numpy(np.concatenate(labels).astype(np.int64))
        train, test = torch.arange(len(y)).split([sum(counts[:-1]), counts[-1]])
        return Source(x, y, train, test, class_names=CLASSES, target_name="class")

    def sources(self) -> list[Path]:
        return self._find()

    def augmentation(self) -> list[Step]:
        if self.augment == "reflect":
            return [partial(crop_and_flip, padding=2, mode="reflect")]
        return [crop_and_flip] if self.augment else []

    def _find(self) -> list[Path]:
        """The six files of the first complete layout, or none if there is no trace of any."""
        layouts = [
            [folder / f"{batch}{suffix}" for batch in BATCHES]
            for name, suffix in SUFFIXES.items()
            for folder in (self.root / name, self.root)
        ]
        try:
            files = max(layouts, key=lambda files: sum(file.is_file() for file in files))
            missing = [file.name for file in files if not file.is_file()]
        except OSError as error:
            raise DataError(f"Cannot read {self.root}: {error.strerror}") from error
        if 0 < len(missing) < len(files):
            raise DataError(f"{files[0].parent} lacks {', '.join(missing)}. {MEND}")
        return [] if missing else files


def _with_mirror_images(samples: Any) -> Samples:
    x, y = samples.x[samples.rows], samples.y[samples.rows].repeat_interleave(2)
    both = torch.stack([x, x.flip(-1)], dim=1).flatten(0, 1)
    return replace(samples, x=both, y=y, rows=torch.arange(len(y)))


def _read_batch(file: Path) -> tuple[np.ndarray, np.ndarray]:
    """Images as uint8 [n, 3072], and their labels."""
    try:
        if file.suffix == ".bin":
            raw = np.fromfile(file, np.uint8)
            if raw.size % (1 + PIXELS):
                raise ValueError("it ends within an image")
            records = raw.reshape(-1, 1 + PIXELS)
            images, labels = records[:, 1:], records[:, 0]
        else:
            with file.open("rb") as stream:
                batch = unpickle(stream)
            # A copy that Python 3 has read and saved again has bytes for keys.
            images, labels = (
                _array(batch.get(key, batch.get(key.encode()))) for key in ("data", "labels")
            )
        if labels.ndim != 1 or not labels.size:
            raise ValueError("it holds no images")
        if images.dtype != np.uint8 or images.shape != (len(labels), PIXELS):
            raise ValueError(f"it does not hold {PIXELS} bytes for each label")
        if not np.isin(labels, range(len(CLASSES))).all():
            raise ValueError("its labels are not 0 to 9")
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}") from error
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise DataError(f"{file} is cut off or is not CIFAR-10: {error}. {MEND}") from error
    return images, labels


def _array(value: object) -> np.ndarray:
    if isinstance(value, list):
        return np.array([_array(item) for item in value])
    return np.asarray(value.rebuilt() if isinstance(value, Record) else value)
