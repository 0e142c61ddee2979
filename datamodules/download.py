"""Fetching an archive and unpacking it, so that a data set's folder is whole or absent."""

import http.client
import shutil
import tarfile
import urllib.request
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from gzip import BadGzipFile
from pathlib import Path
from typing import BinaryIO

from zoo.errors import DataError
from zoo.runtime.atomic import drafted, drafted_folder
from zoo.runtime.hashing import file_digest
from zoo.runtime.progress import progress_bar

TIMEOUT_SECONDS = 30


def fetch(url: str, archive: Path, md5: str | None = None) -> None:
    """Download `url` to the file `archive`, which appears only once it is complete."""
    mend = f"Check the network and try again, or download it yourself to {archive}."
    draft = archive.with_name(f".partial-{uuid.uuid4().hex}")
    with _writing_to(archive.parent), drafted(archive, draft):
        with draft.open("xb") as file:
            try:
                size = _download(url, file, archive.name)
            except (OSError, http.client.HTTPException) as error:
                reason = getattr(error, "reason", error)
                raise DataError(f"Could not download {url}: {reason}. {mend}") from error
        if draft.stat().st_size < size or not _matches(draft, md5):
            raise DataError(f"The download of {url} is cut off or damaged. {mend}")


def _download(url: str, file: BinaryIO, name: str) -> int:
    """Return the size that the server has announced, or 0."""
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
        size = int(response.headers.get("Content-Length", 0))
        with progress_bar(name, total=size, unit="B", unit_scale=True) as bar:
            while chunk := response.read(2**16):
                bar.update(file.write(chunk))
    return size


def unpack(archive: Path, folder: Path, md5: str | None = None) -> None:
    """Make `folder` from the folder of the same name at the top of a tar or zip archive."""
    mend = "Delete it, and download it again."
    with _writing_to(folder.parent), drafted_folder(folder) as draft:
        if not _matches(archive, md5):
            raise DataError(f"{archive} is cut off or damaged. {mend}")
        try:
            if zipfile.is_zipfile(archive):
                with zipfile.ZipFile(archive) as zipped:
                    zipped.extractall(draft.parent)
            else:
                _untar(archive, draft.parent)
        except (EOFError, BadGzipFile, zlib.error, tarfile.TarError, zipfile.BadZipFile) as error:
            raise DataError(f"{archive} is cut off or damaged. {mend}") from error
        if not draft.is_dir():
            raise DataError(f"{archive} holds no folder {folder.name}. {mend}")


def _untar(archive: Path, folder: Path) -> None:
    """Write an archive's files and folders, without their owners and modes, and nothing else.

    `extractall` is safe only with its argument `filter`, which Python has from 3.11.4.
    """
    folder = folder.resolve()
    with tarfile.open(archive) as tarred:
        for member in tarred:
            target = (folder / member.name).resolve()
            if not (target.is_relative_to(folder) and (member.isfile() or member.isdir())):
                raise DataError(
                    f"{archive} holds {member.name}, which is no plain file or folder within it. "
                    "Delete it, and download it again."
                )
            (target if member.isdir() else target.parent).mkdir(parents=True, exist_ok=True)
            if content := tarred.extractfile(member):
                with target.open("wb") as file:
                    shutil.copyfileobj(content, file)


@contextmanager
def _writing_to(parent: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"Cannot write to {parent}: {error.strerror or error}. "
            "Pass another folder as --data.root."
        ) from error


def _matches(path: Path, md5: str | None) -> bool:
    return md5 is None or file_digest(path, "md5") == md5
