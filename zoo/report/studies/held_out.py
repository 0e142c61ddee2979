"""Which scores are of the same held-out samples, so that they may be averaged and ranked."""

import json
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from zoo.metric_specs import MetricSpec
from zoo.runtime.documents import Document, Settings

SIZES = re.compile(r"(twin\.(network\.data\.)?|data\.)((max_)?train_samples|train_subset)$")
"""The keys that set the number of training samples."""
LOCATIONS = "data.root", "data.path", "data.test_path"
_SERVING_ANY = "root", "view", "batch_size", "transform", "train_transform"
_SERVING = (
    *(*_SERVING_ANY, "batch_points", "memory_gb"),
    *("augment", "mirror", "zca", "uncapped_statistics", "scale", "stretch", "yaw", "jitter"),
    *("resample", "damage", "voxels", "class_weights", "balance", "crop", "crops_per_scan"),
    *("mix", "paste", "drop_beams", "drop_remission", "miscalibrate", "window_stride"),
)
"""The arguments of our data sets that change how samples are trained on or served, and not which
are held out. Any other may make other data, and so may a namesake in a class of the user's."""


class Sums(NamedTuple):
    """A split's fingerprint: for each tensor of its batches, a checksum and its tolerance."""

    samples: int
    tensors: list[tuple[complex, float]]

    @classmethod
    def of(cls, stored: Settings) -> Self:
        tensors = [(complex(x, y), float(most)) for x, y, most in stored["sums"].values()]
        return cls(stored["samples"], tensors)

    def shares_a_tensor(self, other: Self) -> bool:
        gaps = (abs(a - b) <= most for a, most in self.tensors for b, _ in other.tensors)
        return any(gaps) or not (self.tensors or other.tensors)

    def is_equal(self, other: Self) -> bool:
        pairs = zip(self.tensors, other.tensors, strict=False)
        is_alike = (self.samples, len(self.tensors)) == (other.samples, len(other.tensors))
        return is_alike and all(abs(a - b) <= most for (a, most), (b, _) in pairs)


@dataclass(eq=False)
class HeldOut:
    """A data set with its split, or with the splits of one protocol.

    Attributes:
        scope: What is known of its content: the digest of its files, or else where it was used.
        protocol: The numbers of folds, or 0, and of splits.
        definition: The settings that choose the samples.
        sums: The fingerprints of the validation and the test samples. Format 1 has none.
        is_of_format_1: Whether the first release has run on it.
        name: Tells it from the others in a report.
    """

    source: str
    metric: MetricSpec
    scope: str
    tested: int | None
    protocol: tuple[int, int]
    definition: Document
    sums: list[Sums] = field(default_factory=list)
    is_of_format_1: bool = False
    name: str = ""

    @property
    def kind(self) -> Hashable:
        """Two that differ in this are never the same."""
        return self.metric.name, self.scope, self.tested, self.protocol, bool(self.sums)

    def is_same(self, other: "HeldOut") -> bool:
        """Whether another of its `kind` holds out the same samples.

        Their inputs may differ, since a view, a transform or the statistics of fewer training
        samples change them. Then the settings must agree, and the targets.
        """
        if self.definition == other.definition:
            return not self.sums or self.sums[-1].shares_a_tensor(other.sums[-1])
        pairs = list(zip(self.sums, other.sums, strict=True))
        return bool(pairs) and all(ours.is_equal(theirs) for ours, theirs in reversed(pairs))


def firsts_of(data: Sequence[HeldOut]) -> dict[HeldOut, HeldOut]:
    """Return for each the first that holds out the same samples."""
    firsts: dict[HeldOut, HeldOut] = {}
    by_kind: dict[Hashable, list[HeldOut]] = {}
    for one in data:
        by_kind.setdefault(one.kind, []).append(one)
    for own in by_kind.values():
        # All pairs would take long. Only equal settings or a near checksum can make a match.
        tensors = [one.sums[-1].tensors[:1] if one.sums else [] for one in own]
        sums, most = np.array([first[0] if first else (0j, 0.0) for first in tensors]).T
        texts = [json.dumps(one.definition, sort_keys=True) for one in own]
        numbers, is_first = np.unique(texts, return_inverse=True)[1], np.zeros(len(own), bool)
        for at, one in enumerate(own):
            is_near = (numbers == numbers[at]) | (abs(sums - sums[at]) <= most.real)
            near = (own[index] for index in np.flatnonzero(is_first & is_near))
            firsts[one] = next((other for other in near if other.is_same(one)), one)
            is_first[at] = firsts[one] is one
    return firsts


def definition_of(settings: Settings, is_capped: bool, has_content: bool) -> Document:
    """Return the settings that choose the samples.

    Args:
        is_capped: Whether they are the twin's samples, and those are not the network's.
        has_content: Whether the files are known by their content, wherever they lie.
    """
    definition, module = {}, str(settings.get("data.class_path")).rpartition(".")[0]
    serving = _SERVING if module.partition(".")[0] in ("", "datamodules", "zoo") else _SERVING_ANY
    for key, value in settings.items():
        own = key.removeprefix("twin.network.") if is_capped else key
        if own.startswith("data.") and own.split(".")[1] not in serving:
            if not (SIZES.match(key) or (has_content and own in LOCATIONS)):
                definition[own] = value
        elif is_capped and key == "twin.max_points":
            definition[key] = value
    return {key: value for key, value in definition.items() if value is not None}
