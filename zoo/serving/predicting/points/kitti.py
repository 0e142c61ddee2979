"""SemanticKITTI's label files and submissions, and its classes in a surveyor's terms."""

import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd

from zoo.data.points.kitti_layout import RAW_IDS
from zoo.errors import DataError
from zoo.serving.predicting.finding import absolute
from zoo.serving.predicting.job import Job

_BENCHMARK_SEQUENCES = range(11, 22)
_UNCLASSIFIED = 1
_ASPRS = {
    2: ("sidewalk", "other-ground", "terrain"),  # ground
    5: ("vegetation", "trunk"),  # high vegetation
    6: ("building",),
    11: ("road", "parking"),  # road surface
}


def asprs_codes(label_ids: Sequence[int]) -> np.ndarray:
    codes = {RAW_IDS[name][0]: code for code, names in _ASPRS.items() for name in names}
    return np.array([codes.get(raw, _UNCLASSIFIED) for raw in label_ids])


def require_label_ids(label_ids: Sequence[int]) -> None:
    if not 0 <= min(label_ids) <= max(label_ids) < 2**16:
        raise ValueError(
            f"A .label file holds ids from 0 to 65535, and the model's are {label_ids}"
        )


def label_bytes(table: pd.DataFrame) -> bytes:
    """The class in the low 16 bits, and no instance."""
    return (table["label_id"].to_numpy().astype("<u4") & 0xFFFF).astype("<u4").tobytes()


def layout_name(scan: Path) -> str | None:
    """Where the benchmark's tools look for the labels of a scan that is in NN/velodyne."""
    folder = absolute(scan).parent
    if folder.name != "velodyne" or not folder.parent.name.isdecimal():
        return None
    return f"sequences/{folder.parent.name}/predictions/{scan.stem}.label"


class Submission:
    """The zip appears with its first scan."""

    def __init__(self, job: Job, stack: ExitStack) -> None:
        self.job, self.stack = job, stack
        self.entries: set[str] = set()

    def name_of(self, scan: Path) -> str:
        if (name := layout_name(scan)) is None:
            raise DataError("A submission takes scans that lie in sequences/NN/velodyne")
        if name in self.entries:
            raise DataError(f"Another scan is already {name} in the submission")
        return name

    def add(self, name: str, table: pd.DataFrame) -> None:
        if not self.entries:
            scratch = self.stack.enter_context(self.job.writing(self.job.named("submission.zip")))
            self.zip = self.stack.enter_context(zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED))
        for folder in PurePosixPath(name).parents[-2::-1]:  # the validator wants an entry for each
            if f"{folder}/" not in self.entries:
                self.zip.mkdir(str(folder))
                self.entries.add(f"{folder}/")
        self.zip.writestr(name, label_bytes(table))
        self.entries.add(name)


@contextmanager
def submission(job: Job) -> Iterator[Submission]:
    with ExitStack() as stack:
        yield (archive := Submission(job, stack))
    missing = [n for n in _BENCHMARK_SEQUENCES if f"sequences/{n}/" not in archive.entries]
    if archive.entries and missing:
        warnings.warn(f"The benchmark also needs the sequences {missing}.", stacklevel=1)
