import numpy as np
import pytest
import torch
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

from datamodules import DataError, KITTIFlow, SemanticKITTI
from datamodules.points.kitti_flow import register

TO_CAMERA = np.array([[0, -1, 0, 0.1], [0, 0, -1, -0.2], [1, 0, 0, -0.3], [0, 0, 0, 1]])
CAR, GONE = 252 | 1 << 16, 254 | 2 << 16
LABELS = np.repeat([40, 50, 0, CAR, GONE], [200, 100, 20, 60, 20]).astype("<u4")


@pytest.fixture
def root(tmp_path):
    """Row i of every scan is the same point of the world. A car drives, and a person vanishes."""
    rng = np.random.default_rng(0)
    for sequence in ("00", "05", "08"):
        folder = tmp_path / "semantickitti/sequences" / sequence
        (folder / "velodyne").mkdir(parents=True)
        (folder / "labels").mkdir()
        (folder / "velodyne/._000000.bin").write_bytes(b"\0")
        world = rng.uniform(-20, 20, (400, 3))
        world[LABELS == CAR] /= 10
        poses = []
        for frame in range(4):
            pose = np.eye(4)
            pose[:3, :3] = Rotation.from_euler("z", 0.1 * frame).as_matrix()
            pose[:3, 3] = [frame, 0.2 * frame, 0.1 * frame]
            poses.append((TO_CAMERA @ pose @ np.linalg.inv(TO_CAMERA))[:3].ravel())
            now = world + np.outer(LABELS == CAR, [1.5, -0.5, 0]) * frame
            scan = np.column_stack([(now - pose[:3, 3]) @ pose[:3, :3], np.arange(400) / 400])
            kept = slice(380 if frame else 400)
            if frame != 2:
                scan[kept].astype("<f4").tofile(folder / f"velodyne/{frame:06}.bin")
                LABELS[kept].tofile(folder / f"labels/{frame:06}.label")
        np.savetxt(folder / "poses.txt", poses)
        (folder / "calib.txt").write_text(f"P0: 1\nTr: {' '.join(map(str, TO_CAMERA[:3].flat))}")
    return tmp_path


def test_the_test_set_is_whole_and_training_is_within_budget(root):
    data = SemanticKITTI(root=root, batch_points=200, yaw=180, mirror="y", scale=0.1)
    assert [len(batch.pos) for batch in data.test_dataloader()] == [400, 380, 380]
    names = [*data.description.class_names, "ignored"]
    found = [names[y] for y in data.splits.tests["test"][0].y[[0, 200, 300, 320, 380]]]
    assert found == ["road", "building", "ignored", "car", "person"]
    assert [len(batch.pos) for batch in data.train_dataloader()] == [200] * 6
    assert len(data.splits.val) == 3
    everything = SemanticKITTI(root=root / "semantickitti", val_fraction=0).splits
    assert (len(everything.train), len(everything.val)) == (6, 0)


@pytest.mark.parametrize("subset", ["sample", "compact"])
def test_training_sees_only_the_capped_points(root, subset):
    data = SemanticKITTI(root=root, batch_size=1, batch_points=30, subset=subset, crops_per_scan=5)
    small = data.capped(max_points=50, max_train_samples=1).splits
    assert [len(part[0].pos) for part in (small.train, small.val, small.tests["test"])] == [50] * 3
    for crop in small.augmented:
        assert torch.isin(crop.point_id, small.train[0].point_id).all()


def test_class_weights(root):
    weights = SemanticKITTI(root=root, class_weights="inverse").description.task_arguments
    counts = {0: 180, 5: 20, 8: 600, 12: 300}
    expected = [1100 / 4 / counts[c] if c in counts else 0 for c in range(19)]
    assert weights["class_weights"] == pytest.approx(expected)
    with pytest.raises(DataError, match="19 numbers"):
        SemanticKITTI(root=root, class_weights=[1, 2]).load()


def test_every_known_point_lands_on_itself(root):
    splits = KITTIFlow(root=root, crops_per_scan=10, stretch=0.1).splits
    assert [int(pair.variant) for pair in splits.tests["test"]] == [0, 1, 2]  # 1 and 3 are no pair
    for pair in [*splits.tests["test"], *splits.augmented]:
        assert torch.allclose((pair.pos + pair.y)[:380], pair.next_pos[:380], atol=2e-3)
        assert pair.known.tolist() == [i < 380 for i in range(len(pair.pos))]
        assert pair.moving.tolist() == [i >= 320 for i in range(len(pair.pos))]


def test_the_added_motion_is_seeded_and_bounded(root):
    plain, _, moved = KITTIFlow(root=root).splits.tests["test"]
    assert torch.equal(moved.y, KITTIFlow(root=root).splits.tests["test"][2].y)
    before, after = plain.next_pos.numpy(), moved.next_pos.numpy()
    turn, _ = Rotation.align_vectors(after - after.mean(0), before - before.mean(0))
    assert 0.01 < np.degrees(turn.magnitude()) <= 3
    assert 0.01 < np.linalg.norm(after.mean(0) - turn.apply(before.mean(0))) <= 1


def test_a_flow_batch_tells_the_second_scans_apart(root):
    batch = next(iter(KITTIFlow(root=root).capped(max_points=390).test_dataloader()))
    assert batch.batch.bincount().tolist() == [390, 380]
    assert batch.next_pos_batch.bincount().tolist() == [380, 390]


def test_partial_views_register_where_centroids_drift():
    rng = np.random.default_rng(0)
    views = rng.uniform(0, [4, 2, 1.5], (2, 1500, 3))
    views[:, :500, 0], views[:, 500:, 1] = 0, 0  # a car's back and side
    before, after = views[0], views[1][views[1, :, 0] < 2.8] + [1, 0.2, 0]
    assert np.linalg.norm(after.mean(0) - before.mean(0) - [1, 0.2, 0]) > 0.3
    assert register(before, after) == pytest.approx([1, 0.2, 0], abs=0.02)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("calib.txt", b"P0: 1", "calib.txt has no line 'Tr:'"),
        ("poses.txt", b"1 0 0 0 0 1 0 0 0 0 1 0", "poses.txt has 1 poses"),
        ("poses.txt", b"1 0 0 0 0 1", "poses.txt, pose 0: expected 12"),
        ("labels/000000.label", bytes(40), "000000.label has 10 labels.*400 points"),
        ("velodyne/000000.bin", b"", "000000.bin is empty"),
        ("velodyne/000000.bin", bytes(30), "000000.bin is cut off"),
    ],
)
def test_bad_files(root, file, content, cause):
    (root / "semantickitti/sequences/08" / file).write_bytes(content)
    with pytest.raises(DataError, match=cause):
        KITTIFlow(root=root).splits.tests["test"][0]


def test_bad_settings(root):
    with pytest.raises(DataError, match="08 is the test set"):
        SemanticKITTI(root=root, val_sequences=[8]).load()
    with pytest.raises(DataError, match="no 'vector' view"):
        SemanticKITTI(root=root, view="vector")


def test_real_warped_points_land_on_the_second_scan(data_root):
    for pair in KITTIFlow(root=data_root, max_train_samples=27).splits.val:
        tree = cKDTree(pair.next_pos, balanced_tree=False)
        for chosen, step in ((~pair.moving, 100), (pair.moving & pair.known, 1)):
            pos, y = pair.pos[chosen][::step], pair.y[chosen][::step]
            warped, wrong = (np.median(tree.query(pos + sign * y)[0]) for sign in (1, -1))
            assert warped < min(0.07, wrong / 1.5)
