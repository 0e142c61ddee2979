"""Arrays that lead with an axis of length 1: one sample, or all of them on the next axis."""

from contextlib import suppress
from dataclasses import replace

from zoo.data.base import DataError
from zoo.data.functions.files import axes
from zoo.data.functions.files.archive import Archive
from zoo.data.functions.files.keys import Keys
from zoo.data.functions.files.reading import Options, PairFile


def open_pairs(
    archive: Archive, keys: Keys, options: Options, like: PairFile | None = None
) -> PairFile:
    """The file in its one sensible reading. That of a test file is the training file's, `like`."""
    many = None
    if options.reader_version > 1 and (squeezed := archive.squeezed()):
        with suppress(DataError):
            many = PairFile(squeezed, keys, options)
    try:
        one = PairFile(archive, keys, options)
    except DataError:
        if many is None:
            raise
        return many
    if many is None or one.count > 1:
        return one
    if like:
        return many if _form(many) == _form(like) != _form(one) else one

    first = one.targets[0]
    at = len(first.axes) - len(many.targets[0].axes)
    is_named = ":" in (one.keys.trajectories or one.keys.targets)[0]
    if is_named or first.axes[at] == "t":
        return one
    if first.axes[at] == "c":
        return many if axes.length(first, "c") > axes.MOST_CHANNELS else one
    raise axes.ambiguous(first, [replace(first, axes="_" * at + many.targets[0].axes), first])


def _form(file: PairFile) -> list[tuple[int, int]]:
    """The channels and the dimension of each function."""
    return [(axes.length(e, "c"), len(axes.space(e))) for e in (*file.inputs, *file.targets)]
