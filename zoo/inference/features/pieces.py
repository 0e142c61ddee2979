"""A problem's batches, cut into numbered pieces that do not depend on the loader's batch size."""

import hashlib
import heapq
import math
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.inference.landmarks import landmarks_among
from zoo.inference.memo import sample_contents
from zoo.inference.posterior import to_rows
from zoo.inference.problem import Example, Problem, joined
from zoo.kernels.gram.structured import span
from zoo.runtime.hashing import tensor_digest

HELD_OUT = 0.2
"""The largest share of the training samples that stands in for a missing validation split."""

_UNSEEN = 32  # samples that are no landmarks, on which the features' error is measured


class Piece(NamedTuple):
    """Some samples. Their rows go by sample, then by position."""

    number: int
    x: Inputs
    y: Tensor
    """The targets, shaped as the model's output."""
    original: Inputs | None
    """The training samples that x is, or is an augmented copy of. None for validation samples."""
    places: Tensor | None = None
    """Where rows share their features, as `FeatureMap.distinct` gives them: each row's place."""

    @property
    def targets(self) -> Tensor:
        """`[rows, outputs]` in float64, with NaN in the rows that have none."""
        return to_rows(self.y).double()

    @property
    def digest(self) -> bytes:
        return tensor_digest([*batches.tensors_of(self.x), self.y])


class Survey:
    """What one reading of the batches tells, before any feature is computed.

    Args:
        problem: Whose batches are read.
        size: The number of samples in a piece.
        landmarks: The number of training samples to draw.
        is_ragged: Whether the targets have a row for each point of a cloud.

    Attributes:
        digests: That of each piece.
        samples: The number of training samples, without copies.
        rows: The number of training rows with targets, with those of copies.
        validation_samples: The number of validation samples.
        validation_rows: The number of their rows with targets.
        has_single_rows: Whether each sample is one row, and has no augmented copies.
        landmarks: Training samples in random order.
        unseen: A few other samples, at random.
        marks: Without a validation split, a number for each training sample that has a target.
            Equal samples have the same.
    """

    def __init__(self, problem: Problem, size: int, landmarks: int, is_ragged: bool) -> None:
        self.problem, self.size, self.is_ragged = problem, size, is_ragged
        self.digests: list[bytes] = []
        self.samples = self.rows = self.validation_samples = self.validation_rows = 0
        self.has_single_rows = not problem.copies
        self._weight = 0.0
        self._target_digests: dict[int, bytes] = {}
        draw, unseen = _Draw(landmarks + _UNSEEN), _Draw(_UNSEEN)
        none = torch.zeros(0, dtype=torch.int64)
        marks, labelled = [none], [none]
        for piece in self.pieces():
            self.digests.append(piece.digest)
            count, weights = batches.count(piece.x), self._class_weights(piece.targets)
            if piece.original is None:
                unseen.offer(piece.x)
                self.validation_samples += count
                self.validation_rows += int(weights.count_nonzero())
                continue
            self.rows += int(weights.count_nonzero())
            self._weight += weights.sum().item()
            if piece.x is piece.original:
                self.samples += count
                self.has_single_rows &= len(weights) == count
                draw.offer(piece.x)
                if not problem.validation:
                    owners = torch.repeat_interleave(self.sizes(piece))
                    marks.append(_marks_of(piece.x))
                    labelled.append(marks[-1][owners[weights.cpu() > 0].unique()])
        if not self.rows:
            raise ValueError("No training sample has a target")
        drawn, others = draw.samples(), unseen.samples()
        if not others:
            kept = len(drawn) - min(_UNSEEN, math.floor(HELD_OUT * len(drawn)))
            drawn, others = drawn[:kept], drawn[kept:] or drawn
        self.landmarks, self.unseen = batches.join(drawn[:landmarks]), batches.join(others)
        self.marks, self._by_place = torch.cat(labelled), torch.cat(marks)
        self._sorted = self._by_place.unique()

    def pieces(self) -> Iterator[Piece]:
        """Read the batches again: each training piece with its copies, and then the validation."""
        problem, number = self.problem, -1
        cut = partial(_cut, size=self.size, is_ragged=self.is_ragged)
        for group in zip_longest(*map(cut, (problem.train, *problem.copies))):
            if None in group or len({batches.count(x) for x, _ in group}) > 1:
                raise ValueError("Each augmented copy must have all training samples, in order")
            for x, y in group:
                number += 1
                if problem.copies and not problem.validation:
                    self._require_order(number, y)
                yield Piece(number, x, y, group[0][0])
        for x, y in cut(problem.validation):
            yield Piece(number := number + 1, x, y, None)

    def marks_of(self, piece: Piece) -> Tensor:
        """Return those of a piece's samples, or zeros if there is a validation split.

        An augmenting loader gives new samples at each reading, which take their places' marks.
        """
        count, known = batches.count(piece.x), self._sorted
        if piece.original is None or not len(known):
            return known.new_zeros(count)
        marks = _marks_of(piece.original)
        is_known = known[torch.searchsorted(known, marks).clamp(max=len(known) - 1)] == marks
        places = piece.number // (1 + len(self.problem.copies)) * self.size + torch.arange(count)
        return marks.where(is_known, self._by_place[places % len(self._by_place)])

    def weights(self, targets: Tensor) -> Tensor:
        """Return the rows' weights. Their mean is 1 over the training rows, copies aside."""
        unit = self._weight / self.rows * (1 + len(self.problem.copies))
        return self._class_weights(targets) / unit

    def sizes(self, piece: Piece) -> Tensor:
        """Return the number of each sample's rows."""
        if self.is_ragged:
            return torch.tensor(batches.cloud_sizes(piece.x))
        return torch.full((len(piece.y),), math.prod(piece.y.shape[2:]))

    def held_out(self, most: int, share: float = HELD_OUT) -> Tensor:
        """Return the marks of a fixed random choice of the distinct samples, if there are two."""
        marks, groups = self.marks.unique(return_inverse=True)
        if len(marks) < 2:
            return marks[:0]
        # By first appearance, since the marks themselves change with the units of the inputs.
        places = torch.arange(len(groups))
        firsts = torch.zeros_like(marks).scatter_reduce(
            0, groups, places, "amin", include_self=False
        )
        chosen = landmarks_among(len(marks), min(most, math.ceil(share * len(marks))))
        return marks[firsts.argsort()[chosen]]

    def _require_order(self, number: int, y: Tensor) -> None:
        """Only its place ties a copy to its sample. Targets that move show that places do."""
        digest = tensor_digest([y])
        if self._target_digests.setdefault(number, digest) != digest:
            raise ValueError(
                "The targets differ from one reading of the batches to the next, so no sample can "
                "be held out with its copies. Switch shuffling off, or give a validation split."
            )

    def _class_weights(self, targets: Tensor) -> Tensor:
        has_target, weights = ~targets.isnan().any(1), self.problem.class_weights
        if weights is None:
            return has_target.double()
        if weights.shape != targets.shape[1:]:
            raise ValueError(
                f"There are {targets.shape[1]} outputs, and class weights of the shape "
                f"{list(weights.shape)}. Give one-hot targets, and a weight for each class."
            )
        return weights.to(targets)[targets.nan_to_num().argmax(1)] * has_target


def _marks_of(x: Inputs) -> Tensor:
    """Return a hash of each sample, of 48 bits so that float64 holds it."""
    digests = (hashlib.blake2b(content, digest_size=6).digest() for content in sample_contents(x))
    return torch.tensor([int.from_bytes(digest) for digest in digests])


class _Draw:
    """Samples at random from batches of unknown number: those with the largest random keys."""

    def __init__(self, size: int) -> None:
        self._size, self._generator = size, torch.Generator().manual_seed(0)
        self._heap: list[tuple[float, Inputs]] = []

    def offer(self, x: Inputs) -> None:
        keys = torch.rand(batches.count(x), generator=self._generator, dtype=torch.float64)
        for at, key in enumerate(keys.tolist()):
            is_full = len(self._heap) == self._size
            if not is_full or key > self._heap[0][0]:
                # A view would keep its whole batch in memory.
                sample = batches.map_tensors(Tensor.clone, batches.take(x, slice(at, at + 1)))
                (heapq.heapreplace if is_full else heapq.heappush)(self._heap, (key, sample))

    def samples(self) -> list[Inputs]:
        return [sample for _, sample in sorted(self._heap, reverse=True)]


def _cut(examples: Iterable[Example], size: int, is_ragged: bool) -> Iterator[Example]:
    """Yield batches of `size` samples, and then those that are left."""
    parts: list[Example] = []
    held = 0
    for x, y in examples:
        start, count = 0, batches.count(x)
        sizes = batches.cloud_sizes(x) if is_ragged else []
        if len(y) != (rows := sum(sizes) if is_ragged else count):
            raise ValueError(f"y has {len(y)} rows for {rows} output points")
        while start < count:
            samples = slice(start, start := min(start + size - held, count))
            parts.append((batches.take(x, samples), y[span(sizes, samples) if sizes else samples]))
            if (held := held + samples.stop - samples.start) == size:
                yield joined(parts)
                parts, held = [], 0
    if parts:
        yield joined(parts)
