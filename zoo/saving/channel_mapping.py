"""How the inputs and the outputs of a fine-tuned network correspond to those of its source."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.data.images.preparation import ImagePreparation
from zoo.data.points.scan_preparation import Scanned
from zoo.data.points.shape_preparation import ShapePreparation
from zoo.data.preparation import DataSpec, Preparation
from zoo.data.tables.preparation import TablePreparation
from zoo.runtime.documents import Keywords

INPUT_SIZES = ("in_features", "in_channels", "input_shape")
OUTPUT_SIZES = ("out_features", "out_channels", "num_classes")
_SYNONYMS = {"remission": "intensity", "reflectance": "intensity"}


@dataclass(frozen=True)
class End:
    """The channels at one end of a network, in terms of the source's."""

    shares: Tensor
    """[new, old]: a new channel's weights as a sum of the old ones'. A row of zeros is new."""
    change: str = ""
    """In words, if there is any."""


class Side(NamedTuple):
    """What is known of the source, or of the new network."""

    sizes: Keywords
    """Its constructor's arguments."""
    data: DataSpec = DataSpec()
    """What it is trained on."""

    @property
    def preparation(self) -> Preparation | None:
        return self.data.preparation

    @property
    def raw_scans(self) -> Scanned | None:
        """Its preparation, if it takes features as they are, and not standardised."""
        scans = self.preparation
        return scans if isinstance(scans, Scanned) and not scans.is_standardised else None

    @property
    def target(self) -> str:
        return "classes" if self.data.class_names else self.data.target_name

    def size(self, names: Sequence[str]) -> int | None:
        size = next((self.sizes[name] for name in names if name in self.sizes), None)
        return size[0] if isinstance(size, Sequence) else size


def output_end(old: Side, new: Side) -> End | None:
    """None if only the weights' shapes can tell."""
    names = [list(side.data.class_names) for side in (old, new)]
    if all(names):
        return _named(*names)
    before, now = old.size(OUTPUT_SIZES), new.size(OUTPUT_SIZES)
    if before is None or now is None:
        return None
    if before != now:
        return End(torch.zeros(now, before), f"it has {now} outputs in place of {before}")
    if old.preparation and new.preparation and old.target != new.target:
        return End(torch.zeros(now, now), f"it gives {new.target} in place of {old.target}")
    return None


def input_end(old: Side, new: Side) -> End | None:
    """None if only the weights' shapes can tell."""
    before, now = old.size(INPUT_SIZES), new.size(INPUT_SIZES)
    if before is None or now is None:
        return None
    old_names, new_names = _input_names(old), _input_names(new)
    if old_names is not None and new_names is not None:
        end = _named(old_names, new_names)
    elif before == now or "in_features" in new.sizes:  # a vector's entries are no channels
        return None
    elif isinstance(old.preparation, ImagePreparation) and {before, now} == {1, 3}:
        # A grey image gives what its copy in three equal channels would.
        change = "grey takes the sum of the colours" if now == 1 else "the colours share grey"
        end = End(torch.full((now, before), 1 / now), change)
    else:
        change = f"it has {now} channels in place of {before}, matched by their order"
        end = End(torch.eye(now, before), change)
    is_raw = old.raw_scans or new.raw_scans
    return _rescaled(end, old, new) if is_raw and "voxels" in new.sizes else end


def _input_names(side: Side) -> list[str] | None:
    known = side.preparation
    if isinstance(known, TablePreparation) and known.named:
        return [name if label is None else f"{name}={label}" for name, label in known.inputs]
    names = known.features if isinstance(known, Scanned | ShapePreparation) else None
    if names is None or len(names) != side.sizes.get("in_channels"):  # one may have several columns
        return None
    return [_SYNONYMS.get(name.casefold(), name) for name in names]


def _named(old: Sequence[str], new: Sequence[str]) -> End:
    """A channel keeps the weights of its name, in any order and any letter case."""
    known, asked = ([name.casefold() for name in names] for names in (old, new))
    if len(set(known)) < len(known) or len(set(asked)) < len(asked):
        known, asked = list(old), list(new)
    groups = {
        "keeps": [name for name, key in zip(new, asked, strict=True) if key in known],
        "adds": [name for name, key in zip(new, asked, strict=True) if key not in known],
        "drops": [name for name, key in zip(old, known, strict=True) if key not in asked],
    }
    change = "; ".join(f"it {what} {_few(names)}" for what, names in groups.items() if names)
    shares = torch.tensor([[float(a == k) for k in known] for a in asked])
    return End(shares.view(len(new), len(old)), change if known != asked else "")


def _rescaled(end: End, old: Side, new: Side) -> End:
    """KITTI's features may be served as they are, and all others are in standard units.

    So a kept feature is converted, and a dropped one stands at its mean. Both go through the
    weights of the constant channel, which follows the features.
    """
    is_alike = not new.preparation or bool(old.raw_scans and new.raw_scans)
    if is_alike and not end.change:
        return end
    old_mean, old_std = _served(old, end.shares.shape[1])
    new_mean, new_std = _served(new, end.shares.shape[0])
    if is_alike:  # a kept feature comes as the source saw it
        new_mean, shares = end.shares @ old_mean, end.shares
    else:
        shares = end.shares * old_std / new_std[:, None]
    whole = torch.block_diag(shares, torch.ones(1, 1))
    whole[-1, :-1] = old_mean - new_mean @ shares
    return End(whole, end.change or "its features are converted to the new data's units")


def _served(side: Side, count: int) -> tuple[Tensor, Tensor]:
    """The features' mean and deviation, as the network sees them."""
    if (scans := side.raw_scans) is None:
        return torch.zeros(count), torch.ones(count)
    return torch.tensor(scans.feature_mean), torch.tensor(scans.feature_std)


def _few(names: Sequence[str]) -> str:
    return ", ".join(names[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")
