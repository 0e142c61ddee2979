import hashlib
import pickle
import shutil
from pathlib import Path
from unittest.mock import Mock
from urllib.error import URLError

import numpy as np
import pytest
import torch
import torchvision

from datamodules import CIFAR10, DataError
from datamodules.images.cifar10 import BATCHES
from zoo.data.images.base import crop_and_flip

IMAGES = np.random.default_rng(0).integers(256, size=(6, 4, 3072), dtype=np.uint8)
IMAGES[..., 2048:] = 7  # a constant channel
LABELS = np.arange(24, dtype=np.uint8).reshape(6, 4) % 10


@pytest.fixture(autouse=True)
def _no_real_download(monkeypatch, tmp_path):
    monkeypatch.setattr(torchvision.datasets.CIFAR10, "url", (tmp_path / "a.tar.gz").as_uri())


def write(root, protocol=None):
    folder = root / f"cifar-10-batches-{'py' if protocol else 'bin'}"
    folder.mkdir(parents=True)
    for name, images, labels in zip(BATCHES, IMAGES, LABELS, strict=True):
        if protocol:
            batch = {b"data": images, b"labels": labels.tolist()}
            (folder / name).write_bytes(pickle.dumps(batch, protocol))
        else:
            np.column_stack([labels, images]).tofile(folder / f"{name}.bin")
    return folder


@pytest.mark.parametrize("protocol", [None, 2, 4, 5])
def test_layouts_give_the_first_images_standardised(tmp_path, protocol):
    raw = IMAGES.reshape(24, 3, 32, 32).astype(float)
    mean, std = (f(raw[:6], axis=(0, 2, 3), keepdims=True) for f in (np.mean, np.std))
    expected = (raw[20:] - mean) / np.maximum(std, 1)
    for root in write(tmp_path, protocol), tmp_path:
        data = CIFAR10(root=root, augment=True, val_fraction=0, max_train_samples=6)
        x, y = next(iter(data.test_dataloader()))
        np.testing.assert_allclose(x, expected, atol=1e-5)
        assert y.tolist() == LABELS[5].tolist()


def test_augmentation_shifts_by_up_to_four_and_mirrors():
    image = torch.zeros(1, 1, 12, 12)
    image[..., 5, 4], image[..., 5, 5] = 2, 1
    crops = crop_and_flip(image.expand(4000, -1, -1, -1))
    assert len(crops.flatten(1).unique(dim=0)) == 9 * 9 * 2
    assert set((crops == 2).nonzero()[:, 2].tolist()) == set(range(1, 10))


def test_reflecting_augmentation_shifts_by_up_to_two_and_adds_no_black():
    (augment,) = CIFAR10(augment="reflect").augmentation()
    crops = augment(torch.arange(1, 65, dtype=torch.uint8).view(8, 8).expand(1000, 1, 8, 8))
    assert len(crops.flatten(1).unique(dim=0)) == 5 * 5 * 2
    assert crops.all()


@pytest.mark.parametrize(("protocol", "size"), [(None, 0), (None, 3073), (None, 4000), (4, 4000)])
def test_cut_off_and_missing_files(tmp_path, protocol, size):
    file = next(write(tmp_path, protocol).glob("data_batch_3*"))
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(DataError, match=r"data_batch_3.* cut off"):
        CIFAR10(root=tmp_path).load()
    file.unlink()
    with pytest.raises(DataError, match="lacks data_batch_3"):
        CIFAR10(root=tmp_path).prepare_data()


def test_the_official_files_of_python_2_are_read(tmp_path):
    class Python2(pickle._Pickler):
        def save(self, value, *args):
            if not isinstance(value, bytes | str):
                return super().save(value, *args)
            raw = value.encode() if isinstance(value, str) else value
            self.write(pickle.BINSTRING + len(raw).to_bytes(4, "little") + raw)

    folder = write(tmp_path, 2)
    expected = CIFAR10(root=tmp_path).read()
    for name, images, labels in zip(BATCHES, IMAGES, LABELS, strict=True):
        with (folder / name).open("wb") as stream:
            Python2(stream, 2).dump({"data": images, "labels": list(labels)})
    found = CIFAR10(root=tmp_path).read()
    assert torch.equal(found.x, expected.x)
    assert torch.equal(found.y, expected.y)


def test_a_pickle_runs_no_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (write(tmp_path, 4) / "test_batch").write_bytes(pickle.dumps(Touch()))
    with pytest.raises(DataError, match="could run code"):
        CIFAR10(root=tmp_path).load()
    assert not (tmp_path / "ran").exists()


def test_download_is_checked_then_unpacked(tmp_path, monkeypatch):
    archive = shutil.make_archive(tmp_path / "a", "gztar", write(tmp_path / "source", 2).parent)
    root = tmp_path / "root"
    with pytest.raises(DataError, match="damaged"):
        CIFAR10(root=root).prepare_data()
    assert not list(root.iterdir())
    md5 = hashlib.md5(Path(archive).read_bytes()).hexdigest()
    monkeypatch.setattr(torchvision.datasets.CIFAR10, "tgz_md5", md5)
    assert len(CIFAR10(root=root).splits.train) == 18


def test_no_data_and_no_network(tmp_path, monkeypatch):
    monkeypatch.setattr("urllib.request.urlopen", Mock(side_effect=URLError("no route")))
    with pytest.raises(DataError, match=r"no route.*download it yourself"):
        CIFAR10(root=tmp_path).prepare_data()
    with pytest.raises(DataError, match=r"--data\.root"):
        CIFAR10(root=tmp_path, download=False).prepare_data()


def test_real_images(data_root):
    splits = CIFAR10(root=data_root, download=False, max_train_samples=5, val_fraction=0).splits
    assert [splits.train[index][1] for index in range(5)] == [6, 9, 9, 4, 1]
    assert len(splits.tests["test"]) == 10_000
