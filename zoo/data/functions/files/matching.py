"""Which arrays of a new file are a trained model's inputs, and what their axes are."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from zoo.data.functions.files import axes
from zoo.data.functions.files.archive import Archive, Entry, split_spec
from zoo.data.functions.files.fields import Stored
from zoo.data.functions.files.keys import ROLE_NAMES, Keys, infer_keys, with_named_roles
from zoo.data.functions.preparation import FunctionPreparation
from zoo.data.functions.quadrature import Spacing
from zoo.errors import DataError

FED = ("trajectories", "inputs", "parameters", "forcings")
"""The roles that become the model's channels, in their order."""
PLACING = ("points", "queries", "mask", "weights", "counts", "query_mask", "query_weights", "times")


def match_keys(
    archive: Archive, trained: FunctionPreparation, given: Sequence[str]
) -> tuple[Keys, Spacing | None]:
    """The file's roles, and the spacing that its layout is known to have.

    An array is the one that is `given`; or the one named as in training; or the one that
    `FunctionPairs` would take; or the only one left.
    """
    wanted = [(role, split_spec(spec)[0]) for role in FED for spec in trained.keys.get(role, [])]
    names = ", ".join(key for _, key in wanted)
    if given and len(given) != len(wanted):
        raise DataError(f"inputs names {len(given)} arrays, and the model takes these: {names}")
    inferred, spacing = Keys(), None
    with suppress(DataError):
        inferred, spacing = infer_keys(archive, Keys())

    roles: dict[str, tuple[str, ...]] = {}
    for (role, name), spec in zip(wanted, given or [""] * len(wanted), strict=True):
        key, letters = split_spec(spec)
        if not key:
            archive.require_links([name])
            is_alone = sum(other == role for other, _ in wanted) == 1
            guesses: Sequence[str] = getattr(inferred, role) if is_alone else ()
            key = _named(archive, name, role) or (guesses[0] if len(guesses) == 1 else "")
            if not key and len(wanted) == 1:
                key = _only_one_left(archive, trained)
            if not key:
                raise archive.error(f"the model takes {names}. Say which to use with --inputs.")
        archive[key]
        roles[role] = (*roles.get(role, ()), f"{split_spec(key)[0]}:{letters}" if letters else key)

    fed = {split_spec(spec)[0] for specs in roles.values() for spec in specs}
    for role in PLACING:
        for specs in trained.keys.get(role, []), getattr(inferred, role):
            keys = {split_spec(spec)[0] for spec in specs}
            archive.require_links(keys)
            if (
                keys
                and keys <= {*archive.arrays, *archive.ungathered, *archive.attributes}
                and not keys & fed
            ):
                roles.setdefault(role, tuple(_fitting(archive, spec) for spec in specs))
    # A target beside the inputs is no coordinate, though it is called y.
    targets = [key for key in _targets(trained) if key not in fed and _is_function(archive, key)]
    found = with_named_roles(archive, Keys(**roles, targets=tuple(targets)))
    return replace(found, parameters=roles.get("parameters", ())), spacing


def _targets(trained: FunctionPreparation) -> list[str]:
    return [split_spec(spec)[0] for spec in trained.keys.get("targets", [])]


def _is_function(archive: Archive, key: str) -> bool:
    return key in archive.arrays and not _rises(archive[key])


def _rises(entry: Entry) -> bool:
    """As a grid's axis does."""
    if not entry.array.is_vector or max(entry.array.shape, default=1) == 1:
        return False
    return bool((np.diff(entry.read().ravel().astype(float)) > 0).all())


def _named(archive: Archive, name: str, role: str) -> str:
    found = [key for key in archive.arrays if key.casefold() == name.casefold()]
    if (
        name in archive.arrays
        or name in archive.ungathered
        or (name in archive.attributes and role == "parameters")
    ):
        found = [name]
    if len(found) != 1:
        return ""
    # Many training files call their input x, and many other files their coordinates.
    is_axis = role not in ("parameters", "forcings") and name in "xyz" and len(archive.arrays) > 1
    return "" if is_axis and _rises(archive[found[0]]) else found[0]


def _only_one_left(archive: Archive, trained: FunctionPreparation) -> str:
    taken = {name for names in ROLE_NAMES.values() for name in names} | {*_targets(trained)}
    left = [
        key
        for key, array in archive.arrays.items()
        if key.lower() not in taken and key not in taken
        if max(array.shape, default=1) > 1
    ]
    if len(left) > 1:
        left = [key for key in left if key not in trained.unused and not _rises(archive[key])]
    return left[0] if len(left) == 1 else ""


def _fitting(archive: Archive, spec: str) -> str:
    """Without the axes of the training file, if this one's array has another number of them."""
    entry = archive[spec]
    return spec if len(entry.axes) == len(entry.array.shape) else entry.key


def match_axes(
    entry: Entry,
    trained: FunctionPreparation,
    role: str,
    position: int,
    shapes: Sequence[axes.Shape],
) -> Entry:
    """The entry with its axes: as it is named, or as in training, or in its only reading.

    `shapes` are those that its points may have. With none, any grid on the domain will do.
    """
    channels, history = trained.channels[role][position], trained.history or 1
    key, letters = split_spec(trained.keys[role][position])
    dim, is_moving = len(trained.points["domain"]), role == "trajectories"

    def fits(reading: Entry) -> bool:
        space = axes.space(reading)
        if shapes and space not in shapes:
            return False
        if not shapes and list(space) != trained.points["shape"]:
            fewest = 2 if entry.axes else axes.FEWEST_POINTS
            if len(space) != dim or min(space) < fewest:
                return False
        if is_moving:
            return axes.length(reading, "c") == channels and axes.length(reading, "t") >= history
        return frames_for(reading, trained, channels) is not None

    def readings(patterns: Sequence[str]) -> list[Entry]:
        return [r for lead in ("n", "") for r in axes.readings(entry, patterns, lead)]

    if entry.axes:
        groups = [[axes.checked(entry)]]
    else:
        like_training = len(letters) == len(entry.array.shape) and (
            entry.key == key or (letters[0] == "n" and not (is_moving and letters[-1] == "t"))
        )
        is_one = trained.by_file and len(letters) == len(entry.array.shape) + 1
        groups = [
            [replace(entry, axes=_on_any_points(letters[1:]))] if is_one else [],
            [replace(entry, axes=_on_any_points(letters))] if like_training else [],
            readings(axes.STILL),
            readings(axes.MOVING) if "t" in letters else [],
        ]
    for group in groups:
        # Two readings that differ only in what they call an axis of length 1 are one.
        found = {
            _essence(reading): reading
            for reading in reversed(group)
            if _valid(reading) and fits(reading)
        }
        if len(found) > 1:
            raise axes.ambiguous(entry, list(found.values()))
        if found:
            return found.popitem()[1]
    takes = f"{channels} channel{'s' * (channels > 1)}"
    if is_moving and history > 1:
        takes = f"{history} frames of {takes}"
    where = f"points of shape {list(shapes[0])}" if shapes else f"a {dim}-D grid"
    raise entry.error(
        f"does not fit the model, which takes {takes} on {where}, and was trained on "
        f"{key}:{letters} ({axes.LEGEND})."
    )


def frames_for(
    entry: Entry, trained: FunctionPreparation, channels: int
) -> tuple[int | None, int | None, int] | None:
    """For an input whose frames are channels: all of them, or those that training took."""
    start, stop, step = trained.frames
    for frames in (None, None, 1), (start, stop, step or 1):
        if Stored([entry], frames=frames).shape[1] == channels:
            return frames
    return None


def _on_any_points(letters: str) -> str:
    """It is the coordinates that tell scattered points from a grid."""
    for axis in "xyz":
        letters = letters.replace("p", axis, 1)
    return letters


def _valid(reading: Entry) -> bool:
    sizes = zip(reading.axes, reading.array.shape, strict=True)
    return all(size == 1 for letter, size in sizes if letter == "_")


def _essence(reading: Entry) -> str:
    sizes = zip(reading.axes, reading.array.shape, strict=True)
    return "".join(letter for letter, size in sizes if size > 1)
