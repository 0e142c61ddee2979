"""The version of a stored format, and the migrations from its earlier ones."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from zoo.runtime.documents import Document


class VersionError(ValueError):
    """A file has a format that this release does not read. The file is not damaged."""


@dataclass(frozen=True)
class Format:
    """A kind of stored document.

    Args:
        version: The one that this release writes.
        migrations: For an earlier version, what turns its document into the next version's.
            A version without one is read as it is.
        oldest: The earliest version that is read.
    """

    version: int
    migrations: Mapping[int, Callable[[Document], Document]] = field(default_factory=dict)
    oldest: int = 1

    def require(self, version: object, source: object) -> int:
        """Return a version that can be read, or raise a `VersionError` that names `source`."""
        if isinstance(version, int) and self.oldest <= version <= self.version:
            return version
        if isinstance(version, int) and 0 < version < self.oldest:
            raise VersionError(
                f"{source} has format {version}, and this continuum-zoo reads only those from "
                f"{self.oldest} on. Delete it, or open it with the release that wrote it."
            )
        raise VersionError(
            f"{source} has format {version!r}, and this continuum-zoo reads up to "
            f"{self.version}. Upgrade continuum-zoo to load it."
        )

    def read(self, document: Document, source: object) -> Document:
        """Return the document in today's format. Its key `version` says which it has."""
        for version in range(self.require(document["version"], source), self.version):
            if migration := self.migrations.get(version):
                document = migration(document)
        return document | {"version": self.version}
