"""Archives unpack safely on every Python, and prepared arrays need no writable home."""

import io
import tarfile

import numpy as np
import pytest

from datamodules import DataError
from datamodules.download import unpack
from zoo.data.points.cache import cached, fetch_array


@pytest.fixture(autouse=True)
def _as_before_python_3_11_4(monkeypatch):
    monkeypatch.delattr(tarfile.TarFile, "extractall")
    monkeypatch.delattr(tarfile.TarFile, "extract")


def archive(folder, **last):
    with tarfile.open(folder / "a.tar.gz", "w:gz") as tarred:
        for fields in {"name": "./set/inner/file", "size": 7, "mode": 0o4000}, last:
            member = tarfile.TarInfo()
            for key, value in fields.items():
                setattr(member, key, value)
            tarred.addfile(member, io.BytesIO(b"content"))
    return folder / "a.tar.gz"


def test_files_and_folders_are_unpacked_without_their_modes(tmp_path):
    unpack(archive(tmp_path, name="set/empty", type=tarfile.DIRTYPE), tmp_path / "set")
    assert (tmp_path / "set/inner/file").read_text() == "content"
    assert (tmp_path / "set/inner/file").stat().st_mode & 0o4600 == 0o600
    assert (tmp_path / "set/empty").is_dir()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("set/../../outside", tarfile.REGTYPE),
        ("{}/outside", tarfile.REGTYPE),
        ("set/link", tarfile.SYMTYPE),
        ("set/link", tarfile.LNKTYPE),
        ("set/pipe", tarfile.FIFOTYPE),
    ],
)
def test_anything_else_is_refused(name, kind, tmp_path):
    file = archive(tmp_path, name=name.format(tmp_path), type=kind, linkname="../../a.tar.gz")
    with pytest.raises(DataError, match="no plain file or folder within it"):
        unpack(file, tmp_path / "set")
    assert list(tmp_path.iterdir()) == [file]


def test_prepared_arrays_need_no_writable_home(tmp_path, monkeypatch):
    (home := tmp_path / "home").touch()  # not even root can make a folder in a file
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda *_: str(home))
    entry = cached(None, [home], {}, lambda: {"a": np.arange(3)})
    assert fetch_array(entry, "a").tolist() == [0, 1, 2]
    assert cached(None, [home], {}, pytest.fail) == entry
    with pytest.raises(DataError, match="Pass another folder as cache_dir"):
        cached(home, [home], {}, dict)
