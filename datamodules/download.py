"""Fetching an archive and unpacking it, so that a data set's folder is whole or absent."""

import hashlib
import http.client
import shutil
import tarfile
import tempfile
import urllib.request
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from gzip import BadGzipFile
from pathlib import Path

from zoo.data.base import DataError

TIMEOUT_SECONDS = 30


def fetch(url: str, archive: Path, md5: str | None = None) -> None:
    """Download `url` to the file `archive`, which appears only once it is complete."""
    from rich.console import Console
    from rich.progress import wrap_file

    mend = f"Check the network and try again, or download it yourself to {archive}."
    with _scratch(archive.parent) as scratch:
        partial = scratch / archive.name
        try:
            with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
                size = int(response.headers.get("Content-Length", 0))
                progress = wrap_file(
                    response,
                    size,
                    description=archive.name,
                    console=Console(stderr=True),
                    transient=True,
                )
                with progress as source, partial.open("wb") as file:
                    shutil.copyfileobj(source, file)
        except (OSError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            raise DataError(f"Could not download {url}: {reason}. {mend}") from error
        if partial.stat().st_size < size or not _matches(partial, md5):
            raise DataError(f"The download of {url} is cut off or damaged. {mend}")
        partial.replace(archive)


def unpack(archive: Path, folder: Path, md5: str | None = None) -> None:
    """Make `folder` from the folder of the same name at the top of a tar or zip archive."""
    mend, was_there = "Delete it, and download it again.", folder.exists()
    with _scratch(folder.parent) as scratch:
        if not _matches(archive, md5):
            raise DataError(f"{archive} is cut off or damaged. {mend}")
        try:
            if zipfile.is_zipfile(archive):
                with zipfile.ZipFile(archive) as zipped:
                    zipped.extractall(scratch)
            else:
                _untar(archive, scratch)
        except (EOFError, BadGzipFile, zlib.error, tarfile.TarError, zipfile.BadZipFile) as error:
            raise DataError(f"{archive} is cut off or damaged. {mend}") from error
        if not (scratch / folder.name).is_dir():
            raise DataError(f"{archive} holds no folder {folder.name}. {mend}")
        try:
            (scratch / folder.name).replace(folder)
        except OSError:
            if folder.exists() and not was_there:
                return  # another job has unpacked it meanwhile
            raise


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
def _scratch(parent: Path) -> Iterator[Path]:
    """A temporary folder from which files reach `parent` by an atomic rename."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=parent) as scratch:
            yield Path(scratch)
    except OSError as error:
        raise DataError(
            f"Cannot write to {parent}: {error.strerror or error}. "
            "Pass another folder as --data.root."
        ) from error


def _matches(path: Path, md5: str | None) -> bool:
    if md5 is None:
        return True
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
    return digest.hexdigest() == md5
