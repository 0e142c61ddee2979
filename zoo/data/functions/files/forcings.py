"""Inputs that change along the trajectories' time axis: fields, or a few numbers for each frame."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from zoo.data.functions.files import axes
from zoo.data.functions.files.archive import Entry
from zoo.data.functions.files.fields import Stored
from zoo.data.functions.trajectories import Forcing


def frame_counts(trajectories: Sequence[Entry]) -> set[int]:
    """The lengths that a forcing's time axis may have: one for each frame, or for each step."""
    return {axes.length(entry, "t") - less for entry in trajectories for less in (0, 1)} - {0, 1}


def moving_readings(entry: Entry, counts: Collection[int]) -> list[Entry]:
    """The readings of an input without named axes in which it is a forcing."""
    found = [] if entry.axes else axes.readings(entry, axes.MOVING)
    return [reading for reading in found if axes.length(reading, "t") in counts]


def likeliest(found: list[Entry], trajectory: Entry) -> list[Entry]:
    """Of an input's readings, those on the trajectory's points that remain plausible."""
    fitting = [r for r in found if axes.space(r) == axes.space(trajectory)]
    counts = frame_counts([trajectory])
    moving = [r for r in fitting if "t" in r.axes and axes.length(r, "t") in counts]
    if len(found) == 1 or not moving:
        return [reading for reading in found if "t" not in reading.axes] or found
    alike = [reading for reading in moving if reading.axes == trajectory.axes]
    still = [r for r in fitting if "t" not in r.axes and axes.plausible(r)]
    return (alike or moving) + still


def parameter_reading(entry: Entry, samples: int, counts: Collection[int]) -> Entry:
    """The parameters with their axes, if they have one of time."""
    shape = entry.array.shape
    if entry.axes or len(shape) not in (2, 3) or shape[0] != samples or shape[1] not in counts:
        return entry
    moving = replace(entry, axes="ntc"[: len(shape)])
    if shape[1] <= axes.MOST_CHANNELS:
        raise axes.ambiguous(entry, [moving, replace(entry, axes="ncc"[: len(shape)])])
    return moving


def checked(entry: Entry, samples: int) -> Entry:
    """The forcing, if its axes fit its array and the samples."""
    if axes.space_axes(entry.axes):
        axes.checked(entry)
    elif not len(entry.array.shape) == len(entry.axes) == len(set(entry.axes) & set("ntc_")):
        raise entry.error(f"cannot have the axes {entry.axes!r} ({axes.LEGEND}).")
    if "n" in entry.axes and axes.length(entry, "n") != samples:
        raise entry.error(f"is not a forcing for each of {samples} samples.")
    return entry


def matched(entry: Entry, trained: str, channels: int, shape: axes.Shape | None) -> Entry:
    """A new file's forcing with its axes: as they are named, or else as in training."""
    one = trained.replace("n", "")
    orders = [entry.axes] if entry.axes else [trained, one, "n" + one]
    for reading in (replace(entry, axes=order) for order in orders):
        if len(reading.axes) == len(entry.array.shape) and "t" in reading.axes:
            lies = axes.space(reading) == (shape if axes.space_axes(trained) else ())
            if lies and axes.length(reading, "c") == channels:
                return reading
    raise entry.error(
        f"does not fit the model, whose forcing had the axes {trained} and {channels} channels, "
        f"on the points of the state ({axes.LEGEND})."
    )


def forcing_of(entries: Sequence[Entry], like: Stored, first: int, frames: int) -> Forcing:
    """The forcing from the frame `first` on, read as the trajectories `like` are.

    Args:
        frames: How many of the file's frames the model sees at each step.
    """
    stop = min(axes.length(entry, "t") for entry in entries)
    fields = [
        replace(
            like,
            entries=[entry],
            frames=(first, stop, 1),
            scattered=like.scattered and bool(axes.space_axes(entry.axes)),
        )
        for entry in entries
    ]
    return Forcing(fields, frames, like.frames[2])
