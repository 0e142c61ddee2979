import numpy as np
import pytest
import torch

from datamodules import KITTIFlow, SemanticKITTI
from zoo.models import PCCNFlow, PCCNSegmentation
from zoo.serving.trained import TrainedModel
from zoo.tasks import Flow, Segmentation


@pytest.fixture(autouse=True)
def _own_cache(in_scratch, tmp_path_factory, monkeypatch):
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda *_: str(cache))


@pytest.fixture(scope="session")
def kitti(tmp_path_factory):
    """Frames 0, 1, 2 and 8 of a road with walls, 1.73 m under a sensor."""
    root, rng = tmp_path_factory.mktemp("kitti"), np.random.default_rng(0)
    for sequence in ("00", "08"):
        folder = root / "sequences" / sequence
        (folder / "velodyne").mkdir(parents=True)
        (folder / "labels").mkdir()
        for frame in (0, 1, 2, 8):
            scan = rng.uniform([-7, -7, -1.73, 0], [7, 7, 1, 0.6], (400, 4))
            scan[:300, 2] = rng.normal(-1.73, 0.01, 300)
            scan[300:350, 0], scan[350:, 1] = 5 - 0.1 * frame, -5
            scan.astype("<f4").tofile(folder / f"velodyne/{frame:06}.bin")
            np.repeat([40, 50], [300, 100]).astype("<u4").tofile(
                folder / f"labels/{frame:06}.label"
            )
        np.savetxt(folder / "poses.txt", [np.eye(4)[:3].ravel()] * 9)
        (folder / "calib.txt").write_text("Tr: 1 0 0 0 0 1 0 0 0 0 1 0")
    return root


@pytest.fixture(scope="session")
def scan_file(kitti):
    return kitti / "sequences/08/velodyne/000000.bin"


@pytest.fixture
def scan(scan_file):
    return np.fromfile(scan_file, "<f4").reshape(-1, 4)


@pytest.fixture(scope="session")
def street_data(kitti):
    return SemanticKITTI(root=kitti, features=["remission", "height", "range"], val_fraction=0)


@pytest.fixture(scope="session")
def streets(street_data):
    torch.manual_seed(0)
    network = PCCNSegmentation(3, 19, width=8, voxels=(0.5, 2), k=6)
    return TrainedModel.of(Segmentation(network, 19), street_data)


@pytest.fixture(scope="session")
def flow_data(kitti):
    return KITTIFlow(root=kitti, val_fraction=0)


@pytest.fixture(scope="session")
def flow(flow_data):
    torch.manual_seed(0)
    return TrainedModel.of(Flow(PCCNFlow(1, width=4, voxels=(1, 2), iterations=1)), flow_data)
