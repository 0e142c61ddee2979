"""Seeded runs of a solver, each of which is cached in a file of its own."""

import io
import math
import random
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from zoo.errors import DataError
from zoo.runtime import atomic
from zoo.runtime.hashing import json_digest
from zoo.runtime.progress import progress_bar

Fields = dict[str, Tensor]
"""Arrays by name, each with the samples along its first axis."""

POINTS_AT_ONCE = {"cpu": 2**15, "cuda": 2**22}
"""So many of the solver's points fit a processor's cache, or keep a GPU busy."""


class SolverError(DataError):
    """A solver has diverged, has not converged, or does not resolve its solution."""


@dataclass(frozen=True)
class Simulation(ABC):
    """An equation with random inputs. A subclass's fields are all that its results depend on."""

    name: ClassVar[str]
    version: ClassVar[int]
    """Raise it whenever the same settings and seed come to give other values."""

    @property
    @abstractmethod
    def solver_shape(self) -> tuple[int, ...]:
        """The grid that one run works on."""

    @abstractmethod
    def run(self, generators: Sequence[Generator], device: torch.device) -> Fields:
        """Draw one input from each generator and solve for it, or raise a `SolverError`."""

    def samples(self, root: Path, seed: int, part: str, count: int) -> Fields:
        """Return the first runs of the stream `part`, and solve those that `root` does not hold.

        A run depends on the seed, the stream and its number alone, and on the device by rounding
        only. So a killed call continues, and a larger count extends a smaller one.
        """
        identity = json_digest([self.name, self.version, asdict(self), seed, part])
        folder = root / "generated" / f"{self.name}-{part}-{identity[:12]}"
        fields: Fields = {}

        def is_read(number: int) -> bool:
            sample = _read(folder / f"{number}.npz", f"{identity}/{number}")
            for key, values in sample.items():
                if key not in fields:
                    fields[key] = values.new_empty(count, *values.shape)
                fields[key][number] = values
            return bool(sample)

        if not (missing := [number for number in range(count) if not is_read(number)]):
            return fields
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        size = max(1, POINTS_AT_ONCE[device.type] // math.prod(self.solver_shape))
        # In orders of their own, ranks and other processes that need the same runs share the work.
        random.SystemRandom().shuffle(missing)
        words = f"Generating {self.name} ({part})"
        with progress_bar(words, shown=True, total=count, initial=count - len(missing)) as bar:
            for start in range(0, len(missing), size):
                batch = missing[start : start + size]
                if numbers := [number for number in batch if not is_read(number)]:
                    seeds = ([seed % 2**64, number, *part.encode()] for number in numbers)
                    solved = self.run(list(map(np.random.default_rng, seeds)), device)
                    arrays = {key: values.cpu().float().numpy() for key, values in solved.items()}
                    for row, number in enumerate(numbers):
                        sample = {key: values[row] for key, values in arrays.items()}
                        _write(folder / f"{number}.npz", f"{identity}/{number}", sample)
                        if not is_read(number):
                            raise DataError(f"{folder} does not keep what is written to it")
                bar.update(len(batch))
        return fields


def white_noise(
    generators: Sequence[Generator], shape: tuple[int, ...], device: torch.device
) -> Tensor:
    """Standard normal numbers `[generators, *shape]` in float64, the same on every device."""
    draws = np.stack([generator.standard_normal(shape) for generator in generators])
    return torch.from_numpy(draws).to(device)


def strided(values: Tensor, stride: int, dim: int) -> Tensor:
    """One point in `stride` along each of the last `dim` axes."""
    return values[(slice(None),) * (values.ndim - dim) + (slice(None, None, stride),) * dim]


def _read(file: Path, identity: str) -> Fields:
    """Return nothing for a file that is absent, damaged or another run's. A zip has checksums."""
    try:
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream) as arrays:
            if str(arrays["identity"]) != identity:
                return {}
            return {key: torch.from_numpy(arrays[key]) for key in arrays["keys"].tolist()}
    except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
        return {}


def _write(file: Path, identity: str, sample: dict[str, np.ndarray]) -> None:
    content = io.BytesIO()
    np.savez(content, identity=identity, keys=list(sample), **sample)  # type: ignore[arg-type]
    try:
        atomic.replace(file, content.getbuffer(), shared=True)
    except OSError as error:
        raise DataError(f"{error}. Pass another folder as --data.root.") from error
