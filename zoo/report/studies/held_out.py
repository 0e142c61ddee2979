"""Which scores are of the same held-out samples, so that they may be averaged and ranked."""

import math
import re
from collections.abc import Hashable
from dataclasses import dataclass, field

from zoo.metric_specs import MetricSpec
from zoo.runtime.documents import Document, Settings

SIZES = re.compile(r"(twin\.(network\.data\.)?|data\.)((max_)?train_samples|train_subset)$")
"""The keys that set the number of training samples."""
LOCATIONS = "data.root", "data.path", "data.test_path"
_SERVING = (
    *("root", "view", "batch_size", "batch_points", "memory_gb", "transform", "train_transform"),
    *("augment", "mirror", "zca", "uncapped_statistics", "scale", "stretch", "yaw", "jitter"),
    *("resample", "damage", "voxels", "class_weights", "balance", "crop", "crops_per_scan"),
    *("mix", "paste", "drop_beams", "drop_remission", "miscalibrate", "window_stride"),
)
"""The arguments of our data sets that change how samples are trained on or served, and not which
are held out. Any other may make other data."""


@dataclass(eq=False)
class HeldOut:
    """A data set with its split, or with the splits of one protocol.

    Attributes:
        scope: What is known of its content: the digest of its files, or else where it was used.
        protocol: The numbers of folds and of splits.
        definition: The settings that choose the samples.
        sums: The fingerprints of the validation and the test samples. Format 1 has none.
        is_of_format_1: Whether the first release has run on it.
        name: Tells it from the others in a report.
    """

    source: str
    metric: MetricSpec
    scope: str
    tested: int | None
    protocol: tuple[int | None, int]
    definition: Document
    sums: list[Document] = field(default_factory=list)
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
            return not self.sums or any(_matches(self.sums[-1], other.sums[-1]))
        pairs = list(zip(self.sums, other.sums, strict=True))
        return bool(pairs) and all(_is_equal(*pair) for pair in reversed(pairs))


def definition_of(settings: Settings, is_capped: bool, has_content: bool) -> Document:
    """Return the settings that choose the samples.

    Args:
        is_capped: Whether they are the twin's samples, and those are not the network's.
        has_content: Whether the files are known by their content, wherever they lie.
    """
    definition = {}
    for key, value in settings.items():
        own = key.removeprefix("twin.network.") if is_capped else key
        if own.startswith("data.") and own.split(".")[1] not in _SERVING:
            if not (SIZES.match(key) or (has_content and own in LOCATIONS)):
                definition[own] = value
        elif is_capped and key in ("twin.max_points", "twin.max_test_samples"):
            definition[key] = value
    return {key: value for key, value in definition.items() if value is not None}


def _matches(first: Document, second: Document) -> list[bool]:
    """For each tensor of a split, whether the other has it too, under any name."""
    theirs = second["sums"].values()
    found = [any(_is_close(own, one) for one in theirs) for own in first["sums"].values()]
    return found or [not theirs]


def _is_equal(first: Document, second: Document) -> bool:
    ours, theirs = first["sums"], second["sums"]
    is_alike = first["samples"] == second["samples"] and ours.keys() == theirs.keys()
    return is_alike and all(_is_close(ours[name], theirs[name]) for name in ours)


def _is_close(first: list[float], second: list[float]) -> bool:
    """Each is a complex sum and its tolerance."""
    return math.hypot(first[0] - second[0], first[1] - second[1]) <= first[2]
