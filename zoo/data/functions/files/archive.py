"""A file's arrays by key, with one group or file a sample gathered, and a test part."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from zoo.data.folders import files_in
from zoo.data.functions.files.arrays import Array, Index, stack
from zoo.data.functions.files.formats import READERS, read_arrays, unreadable
from zoo.errors import DataError
from zoo.runtime.progress import progress_bar

# "0007/data", "sample_7/u" and "nodes/7" are sample 7 of "data", "u" and "nodes".
NUMBERED_GROUP = re.compile(r"(?P<parent>(?:.*?/)??)[^/]*?(?P<number>\d+)/(?P<name>.+)")
NUMBERED_ITEM = re.compile(r"(?P<parent>.+/)(?P<number>\d+)(?P<name>)")
PART = re.compile(r"^(train|test)[_/]|_(train|test)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Entry:
    """An array as the user named it: "key", or "key:axes"."""

    path: Path
    key: str
    array: Array
    axes: str

    def __str__(self) -> str:
        return f"{self.key} {list(self.array.shape)}"

    def error(self, message: str) -> DataError:
        return DataError(f"{self.path}: {self} {message}")

    def sample(self, number: int) -> str:
        """What a message calls a sample: its file, if it has one of its own."""
        files = [file for member in self.array.members[number:][:1] for file in member.files]
        return str(files[0]) if files and self.path.is_dir() else f"sample {number}"

    def read(self, index: Index = ()) -> np.ndarray:
        if self.array.is_text:
            raise self.error("is text, which only the classes of FunctionLabels may be.")
        if (values := self._stored(index)).dtype.kind not in "biuf":
            raise self.error("is not real. Save real and imaginary parts as two channels.")
        return values

    def words(self) -> list[str]:
        """The strings of an array of text, without the blanks that MATLAB pads them with."""
        return [
            (word.decode(errors="replace") if isinstance(word, bytes) else str(word)).strip()
            for word in self._stored(()).ravel()
        ]

    def _stored(self, index: Index) -> np.ndarray:
        try:
            return np.asarray(self.array.read(index))
        except MemoryError:
            raise self.error("does not fit in memory. Save it as .h5.") from None
        except DataError:
            raise
        except Exception as error:  # Damage past the header shows only now.
            raise unreadable(self.path, error) from error


class Archive:
    def __init__(self, path: Path, arrays: dict[str, Array]) -> None:
        self.path = path
        self.texts = {key: array for key, array in arrays.items() if array.is_text}
        """The arrays and attributes of strings, with those of numbered groups also stacked."""
        arrays = {key: array for key, array in arrays.items() if not array.is_text}
        with suppress(DataError):
            self.texts |= gathered(path, self.texts)
        self.attributes = {key: array for key, array in arrays.items() if array.is_attribute}
        """Those of HDF5, with those of numbered groups also stacked under one key."""
        arrays = {key: array for key, array in arrays.items() if not array.is_attribute}
        with suppress(DataError):
            self.attributes |= gathered(path, self.attributes)
        self.broken = {key: array.fault for key, array in arrays.items() if array.fault}
        """The links that lead nowhere."""
        self.ungathered = {key: array for key, array in arrays.items() if not array.fault}
        own = {key: array for key, array in self.ungathered.items() if not array.is_alias}
        self.arrays = gathered(path, own)
        """The arrays, with those of numbered groups and lists stacked under one key."""
        if numbered := [key for key in self.broken if re.search(r"\d(/|$)", key)]:
            # One that is named like the others but for its number is a sample.
            kin = {re.sub(r"\d+", "0", key) + "/" for key in own}
            self.require_links(
                key
                for key in numbered
                if any(other.startswith(re.sub(r"\d+", "0", key) + "/") for other in kin)
            )

    def require_links(self, keys: Iterable[str]) -> None:
        """Refuse if one of these keys is a link that leads nowhere, or lies behind one."""
        for key in keys:
            for link, fault in self.broken.items():
                if f"{key}/".lower().startswith(f"{link}/".lower()):
                    raise DataError(f"{self.path}: {fault}")

    def squeezed(self) -> "Archive | None":
        """Without the arrays' leading axes of length 1, if more than a vector has one."""
        arrays = self.ungathered | self.arrays
        if all(array.is_vector or array.shape[0] > 1 for array in arrays.values()):
            return None
        archive = copy.copy(self)
        archive.arrays = {key: array.squeezed() for key, array in self.arrays.items()}
        archive.ungathered = {key: array.squeezed() for key, array in self.ungathered.items()}
        return archive

    def __getitem__(self, spec: str) -> Entry:
        key, axes = split_spec(spec)
        array = self.arrays.get(key) or self.ungathered.get(key) or self.attributes.get(key)
        if array is None and spec in self.attributes:  # such as n_train, which names no part
            key, array = spec, self.attributes[spec]
        if array is None:
            self.require_links([key])
            if (array := self.texts.get(key)) is None:
                raise self.error(f"there is no key {key!r}.")
        return Entry(self.path, key, array, axes)

    def error(self, message: str) -> DataError:
        shown = self.ungathered if len(self.ungathered) <= 8 else self.arrays
        listed = [f"{key} {list(array.shape)}" for key, array in shown.items()]
        keys = ", ".join(listed[:40] + ["..."] * (len(listed) > 40)) or "none"
        links = "".join(f" {fault}" for fault in list(self.broken.values())[:3])
        if names := [key for key in self.attributes if not NUMBERED_GROUP.fullmatch(key)]:
            links = f" Its numeric attributes are: {', '.join(names[:40])}.{links}"
        return DataError(f"{self.path}: {message} Its numeric arrays are: {keys}.{links}")


def split_spec(spec: str) -> tuple[str, str]:
    key, _, axes = spec.partition(":")
    return PART.sub("", key.strip().lstrip("/")), axes.strip()


def open_parts(path: Path, decoded: bool = True) -> dict[str, Archive]:
    """The file as "train", or as "train" and "test" if it has keys like x_train and x_test.

    A folder has a file for each sample, and those in a folder `test` within it are for testing.
    """
    if path.is_dir():
        return _folder_parts(path, decoded)
    parts: dict[str, dict[str, Array]] = defaultdict(dict)
    for key, array in read_arrays(path, decoded).items():
        # An attribute belongs to its owner's part, though it is called n_train.
        tag = PART.search(key[: key.rfind("/") + 1] if array.is_attribute else key)
        part, name = ((tag[1] or tag[2]).lower(), PART.sub("", key)) if tag else ("", key)
        parts[part][name] = array
    shared = parts.pop("", {})
    for name in [name for name in parts if all(array.is_text for array in parts[name].values())]:
        del parts[name]  # Notes or names are no samples.
    if shared.keys() & parts.get("test", {}).keys():  # Beside x_test, a plain x is for training.
        parts.setdefault("train", {})
    if len(parts) < 2:
        parts = {"train": next(iter(parts.values()), {})}
    return {name: Archive(path, shared | arrays) for name, arrays in parts.items()}


def _folder_parts(folder: Path, decoded: bool) -> dict[str, Archive]:
    try:
        files = files_in(folder, READERS)
    except DataError as error:
        raise DataError(f"{folder}: {error}") from None
    parts: dict[str, list[Archive]] = defaultdict(list)
    for file in progress_bar(steps=files, unit="file"):
        is_test = "test" in map(str.lower, file.relative_to(folder).parts[:-1])
        parts["test" if is_test else "train"].append(Archive(file, read_arrays(file, decoded)))
    if len(parts) < 2:
        parts = {"train": next(iter(parts.values()))}
    return {name: Archive(folder, _stacked(samples)) for name, samples in parts.items()}


def _stacked(samples: list[Archive]) -> dict[str, Array]:
    """The arrays and attributes of one file a sample. What some lack is an error if it is used."""
    found = [sample.texts | sample.attributes | sample.arrays for sample in samples]
    arrays = {}
    for key, like in {key: array for own in found for key, array in own.items()}.items():
        members = []
        for sample, own in zip(samples, found, strict=True):
            if key not in own or len(own[key].shape) != len(like.shape):
                lacks = (
                    f"another number of axes for {key} than" if key in own else f"no {key}, unlike"
                )
                fault = f"{sample.path} has {lacks} the other files. Mend it, or move it away."
                is_optional = like.is_attribute or like.is_text
                array = Array.refused(fault, fault="" if is_optional else fault)
                break
            members.append(replace(own[key], files=(sample.path, *own[key].files)))
        else:
            array = stack(members)
        arrays[key] = replace(array, is_attribute=like.is_attribute, is_text=like.is_text)
    return arrays


def gathered(path: Path, arrays: dict[str, Array]) -> dict[str, Array]:
    result: dict[str, Array] = {}
    families: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    numbers: dict[str, set[int]] = defaultdict(set)
    for key, array in arrays.items():
        match = NUMBERED_GROUP.fullmatch(key) or NUMBERED_ITEM.fullmatch(key)
        if not match:
            result[key] = array
            continue
        family, number = families[match["parent"], match["name"]], int(match["number"])
        if family.setdefault(number, key) != key:
            raise DataError(f"{path}: {family[number]} and {key} are both sample {number}.")
        numbers[match["parent"]].add(number)
    for (parent, name), family in families.items():
        members = [arrays[family[number]] for number in sorted(family)]
        # With a group missing, the samples of two keys would not line up.
        if family.keys() == numbers[parent] and len({len(m.shape) for m in members}) == 1:
            result[(parent + name).rstrip("/")] = stack(members)
        else:
            result |= {key: arrays[key] for key in family.values()}
    return result
