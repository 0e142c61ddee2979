"""The arrays of an HDF5 or netCDF-4 file, as the values that their stored numbers stand for."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from zoo.data.functions.files.arrays import Array, Index, native
from zoo.errors import DataError
from zoo.runtime.documents import Document

if TYPE_CHECKING:
    import h5py

_BARE_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"


def hdf5_arrays(path: Path, matlab: bool = False, decoded: bool = True) -> dict[str, Array]:
    """Find the arrays and attributes, also through links.

    Without `decoded` the file is read as it is stored: with packed numbers, and without links.
    """
    import h5py

    arrays: dict[str, Array] = {}
    attributes: dict[str, Array] = {}

    def add(key: str, node: "h5py.Dataset", name: str, is_alias: bool = False) -> None:
        if decoded and not (matlab or is_alias):
            attributes.update(_attributes(node, f"{key}/"))
        if not isinstance(node, h5py.Dataset) or key.startswith("#") or node.shape is None:
            return
        if matlab and h5py.check_ref_dtype(node.dtype):
            for position, cell in enumerate(node[()].T.ravel()):
                add(f"{key}/{position}", target := node.file[cell], target.name)
        elif h5py.check_string_dtype(node.dtype) or node.attrs.get("MATLAB_class") == b"char":
            shape = node.shape[1:] if node.dtype.kind == "u" else node.shape
            read = partial(_read_text, path, name)
            arrays[key] = Array(shape, read, is_alias=is_alias, is_text=True)
        elif node.dtype.kind in "biufcV" and _holds_numbers(node):
            shape = node.shape[::-1] if matlab else node.shape
            try:
                files = {Path(node.file.filename): None} | dict.fromkeys(_other_files(node))
            except DataError as fault:  # It matters only if the array is used.
                arrays[key] = Array.refused(f"{path}: {key} {fault}", shape)
            else:
                read = partial(_read, path, name, matlab, decoded)
                others = tuple(file for file in files if file != path)
                arrays[key] = Array(shape, read, files=others, is_alias=is_alias)

    def walk(group: "h5py.Group", prefix: str, above: tuple, is_alias: bool) -> None:
        """HDF5's own visit follows no soft or external link."""
        group.visititems(lambda name, node: add(prefix + name, node, prefix + name, is_alias))
        if decoded and not (matlab or is_alias):
            attributes.update(_attributes(group, prefix))
        links: Document = {}
        if decoded:
            group.visititems_links(links.__setitem__)
        for name, link in links.items():
            if (key := prefix + name) in arrays or key.startswith("#"):
                continue
            try:
                node = group[name]
            except (KeyError, OSError, RuntimeError):
                if isinstance(link, h5py.ExternalLink):
                    fault = (
                        f"{key} is a link to {link.path} in {link.filename}, which cannot be "
                        f"opened. Put that file back beside {Path(group.file.filename).name}."
                    )
                    arrays[key] = Array.refused(f"{path}: {fault}", fault=fault)
                continue
            is_second = is_alias or node.id.fileno == group.id.fileno
            if not isinstance(node, h5py.Group):
                add(key, node, key, is_second)
            elif not (isinstance(link, h5py.HardLink) or node in above):
                walk(node, f"{key}/", (*above, node), is_second)

    with h5py.File(path, "r") as file:
        walk(file, "", (file["/"],), False)
    return arrays | {key: array for key, array in attributes.items() if key not in arrays}


def _holds_numbers(dataset: "h5py.Dataset") -> bool:
    name = dataset.attrs.get("NAME")
    return not (isinstance(name, bytes) and name.startswith(_BARE_DIMENSION))


def _attributes(node: "h5py.HLObject", prefix: str) -> Iterator[tuple[str, Array]]:
    """What is attached to a group or an array. The attributes of netCDF itself begin with _."""
    import h5py

    for name in node.attrs:
        with suppress(OSError, TypeError):  # a type that NumPy lacks
            stored = node.attrs.get_id(name)
            is_text = bool(h5py.check_string_dtype(stored.dtype))
            if stored.shape is None or name[:1] == "_":
                continue
            if is_text or stored.dtype.kind in "biuf":
                values = native(node.attrs[name])
                read = values.__getitem__
                yield prefix + name, Array(values.shape, read, is_attribute=True, is_text=is_text)


def _read_text(path: Path, name: str, index: Index) -> np.ndarray:
    import h5py

    with h5py.File(path, "r") as file:
        stored = np.asarray(file[name][()])
    if stored.dtype.kind == "u":  # MATLAB's characters, with a word in each column
        stored = np.array(["".join(map(chr, word)) for word in stored.T])
    return np.asarray(stored[index])


def _read(path: Path, name: str, matlab: bool, decoded: bool, index: Index) -> np.ndarray:
    import h5py

    # Opening takes a fraction of a millisecond, and leaves no handle for a fork to share.
    with h5py.File(path, "r") as file:
        dataset = file[name]
        if matlab:  # It writes the axes in reverse.
            return native(dataset[index[::-1]]).T
        stored = native(dataset[index])
        return _decoded(stored, dataset) if decoded and stored.dtype.kind in "iuf" else stored


def _decoded(stored: np.ndarray, dataset: "h5py.Dataset") -> np.ndarray:
    """stored * scale_factor + add_offset, and NaN for what is missing, by the CF conventions."""
    is_unsigned = stored.dtype.kind == "i" and "true" in str(dataset.attrs.get("_Unsigned")).lower()

    def typed(numbers: ArrayLike) -> np.ndarray:
        numbers = np.asarray(numbers)
        if stored.dtype.kind == "f":  # A float64 attribute marks its rounding in a float32 array.
            with np.errstate(over="ignore"):
                return numbers.astype(stored.dtype, copy=False)
        if is_unsigned and numbers.dtype.kind == "i":
            return numbers.astype(stored.dtype).view(stored.dtype.str.replace("i", "u"))
        return numbers

    def attribute(name: str) -> np.ndarray:
        try:
            numbers = np.ravel(dataset.attrs.get(name, []))
            return numbers if numbers.dtype.kind in "iuf" else numbers.astype(float)
        except (TypeError, ValueError):
            raise DataError(
                f"{dataset.file.filename}: the {name} of {dataset.name} is not a number. Mend it."
            ) from None

    values, scale, offset = typed(stored), attribute("scale_factor"), attribute("add_offset")
    if max(scale.size, offset.size) > 1:
        raise DataError(
            f"{dataset.file.filename}: {dataset.name} has several values of scale_factor or "
            "add_offset. Save it unpacked."
        )
    unpacked = values
    if scale.size or offset.size:
        unpacked = values.astype(np.float64) * scale.prod() + offset.sum()

    marks = [attribute("_FillValue"), attribute("missing_value")]
    # HDF5's own fill value is 0 unless it was set. netCDF's default for bytes is an ordinary value.
    if dataset.fillvalue != 0 and stored.dtype.itemsize > 1:
        marks.append(np.ravel(dataset.fillvalue))
    missing = [values == mark for numbers in marks for mark in typed(numbers)]
    ends = attribute("valid_range")
    for bounds, beyond in [
        (ends[:1] if ends.size else attribute("valid_min"), np.less),
        (ends[1:] if ends.size else attribute("valid_max"), np.greater),
    ]:
        # Against the conventions, many files give a packed array's range in its unpacked units.
        is_unpacked = bounds.dtype.kind == "f" and stored.dtype.kind != "f"
        missing += [beyond(unpacked if is_unpacked else values, bound) for bound in typed(bounds)]
    if not any(part.any() for part in missing):
        return unpacked
    return np.where(np.logical_or.reduce(missing), np.nan, unpacked)


def _other_files(dataset: "h5py.Dataset", depth: int = 0) -> Iterator[Path]:
    """The files that hold the array's data. HDF5 reads the fill value where a source is gone."""
    import h5py

    own = Path(dataset.file.filename)
    for name, *_ in dataset.external or ():
        yield Path(name)
    if not dataset.is_virtual:
        return
    if depth > 8:
        raise DataError("is a virtual array that is among its own sources. Save a plain array.")
    mapped = 0.0
    for region, file_name, name, _ in dataset.virtual_sources():
        file = own if file_name == "." else _source_file(own, file_name)
        try:
            with h5py.File(file, "r") as opened:
                source = opened[name]
                if {"scale_factor", "add_offset"} & source.attrs.keys() - dataset.attrs.keys():
                    raise DataError(
                        f"is a virtual array whose source {name} in {file_name} is packed. "
                        "Give it the source's scale_factor and add_offset, or save it unpacked."
                    )
                yield from (file, *_other_files(source, depth + 1))
        except (OSError, KeyError):
            raise DataError(
                f"is a virtual array whose source {name} in {file_name} cannot be opened. "
                f"Put that file back beside {own.name}."
            ) from None
        is_endless = region.get_select_type() == h5py.h5s.SEL_HYPERSLABS and (
            region.is_regular_hyperslab()
            and h5py.h5s.UNLIMITED in sum(region.get_regular_hyperslab(), ())
        )
        mapped += math.inf if is_endless else region.get_select_npoints()
    if mapped < dataset.size and dataset.fillvalue == 0:
        raise DataError(
            "is a virtual array with parts that have no source, and would read as zeros. "
            "Map all of it, or give it the fill value NaN."
        )


def _source_file(own: Path, name: str) -> Path:
    """Where HDF5 looks for a virtual array's source, in its order."""
    path = Path(name)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(own.parent))
    folders = [*filter(None, prefixes.split(os.pathsep)), str(own.parent), "."]
    places = [Path(folder, path.name if path.is_absolute() else path) for folder in folders]
    return next((p for p in [path] * path.is_absolute() + places if p.is_file()), path)
