import pickle
import shutil

import h5py
import numpy as np
import pytest
import torch
import trimesh

from datamodules import CloudFolder, DataError, Digits, GeneratedShapes, ModelNet, download
from zoo.data.points import shape_preparation
from zoo.training.fingerprint import fingerprint

NAMES = [
    "bathtub",
    "bed",
    "chair",
    "desk",
    "dresser",
    "monitor",
    "stand",
    "sofa",
    "table",
    "toilet",
]


def labels(samples):
    return np.array([int(cloud.y) for cloud in samples])


def table(rng, count=64):
    """Top-heavy along z."""
    pos = rng.uniform(-1, 1, (count, 3))
    pos[count // 5 :, 2] = 1
    return pos


def write_hdf5(folder, axes=(0, 1, 2)):
    folder.mkdir()
    (folder / "shape_names.txt").write_text("\r\n".join(NAMES))
    rng = np.random.default_rng(0)
    for split, each in (("train", 10), ("test", 4)):
        with h5py.File(folder / f"ply_data_{split}0.h5", "w") as file:
            file["data"] = np.stack([table(rng) * 7 + 3 for _ in range(10 * each)])[..., axes]
            file["label"] = np.repeat(np.arange(10, dtype=np.uint8), each)[:, None]


def write_meshes(folder, names=NAMES):
    text = trimesh.creation.box((1, 2, 4)).export(file_type="off")
    for name in names:
        for split in ("train", "test"):
            (folder / name / split).mkdir(parents=True)
            (folder / name / split / f"{name}_{split}.off").write_text(text)
            (folder / name / split / "._a.off").write_bytes(b"\0")
        (folder / name / ".DS_Store").write_bytes(b"\0")
    (folder / "README.txt").write_text("Shapes")


def test_a_batch_and_its_description():
    data = GeneratedShapes(train_samples=20, test_samples=5, max_points=32, batch_size=17)
    first, last = data.train_dataloader()
    assert (first.pos.shape, first.pos.dtype, first.x) == ((17 * 32, 3), torch.float32, None)
    assert (last.y.shape, last.y.dtype) == ((1,), torch.int64)
    assert data.description.sizes == {"in_channels": 0, "dim": 3, "out_features": 5}
    again = pickle.loads(pickle.dumps(data.splits.val))
    assert torch.equal(again[0].pos, data.splits.val[0].pos)


def test_occupancy_tells_generated_shapes_apart():
    data = GeneratedShapes(view="vector", voxels=6, train_samples=150, batch_size=150)
    (x, y), (x_test, y_test) = next(iter(data.train_dataloader())), *data.test_dataloader()
    assert x.shape[1] == data.description.sizes["in_features"] == 216
    assert (y[torch.cdist(x_test, x).argmin(1)] == y_test).float().mean() > 0.6


def test_only_fixed_samples_keep_the_model_transform():
    calls = []
    data = GeneratedShapes(train_samples=5, test_samples=1, stretch=0.2, yaw=30, resample=True)
    data.serve("points", lambda cloud: calls.append(cloud.pos) or cloud)
    data.splits.train[0].pos = None
    assert torch.equal(data.splits.train[0].pos, calls[0])
    assert len(calls) == 1
    drawn = [data.splits.augmented[0].pos for _ in range(2)]
    assert not torch.equal(*drawn)
    assert calls[2] is drawn[1]


def test_caps_are_fair_subsets(tmp_path):
    write_hdf5(tmp_path / "modelnet10_hdf5")
    data = ModelNet(root=tmp_path, val_fraction=0, resample=True)
    small = data.capped(max_train_samples=20, max_test_samples=10, max_points=8)
    assert np.bincount(labels(small.splits.train)).tolist() == [2] * 10
    assert sorted(labels(small.splits.tests["test"])) == list(range(10))
    assert torch.equal(small.splits.train[3].pos, data.splits.train[3].pos[:8])
    assert small.splits.augmented is None


def test_hdf5_with_y_up_gives_the_same_unit_shapes(tmp_path):
    write_hdf5(tmp_path / "z")
    write_hdf5(tmp_path / "y", axes=(1, 2, 0))
    z, y = (ModelNet(root=tmp_path / up).splits.val[0].pos for up in "zy")
    assert torch.allclose(z, y, atol=1e-6)
    assert z.mean(0).abs().max() < 1e-6
    assert z.norm(dim=1).max() == pytest.approx(1)


def test_hdf5_fill_values_are_no_points_and_packed_labels_are_unpacked(tmp_path):
    write_hdf5(folder := tmp_path / "modelnet10_hdf5")
    with h5py.File(folder / "ply_data_test0.h5", "r+") as file:
        file["label"][:] = 2 * file["label"][:]
        file["label"].attrs["scale_factor"] = 0.5
    assert np.bincount(ModelNet(root=tmp_path).read().labels).tolist() == [14] * 10
    with h5py.File(folder / "ply_data_test0.h5", "r+") as file:
        file["data"][0, 0] = file["data"].attrs["_FillValue"] = -9999
    with pytest.raises(DataError, match="marked as missing"):
        ModelNet(root=tmp_path).read()


def test_the_files_behind_hdf5s_links_identify_the_data(tmp_path):
    write_hdf5(folder := tmp_path / "modelnet10_hdf5")
    (folder / "ply_data_test0.h5").rename(linked := folder / "points.hdf")
    with h5py.File(folder / "ply_data_test0.h5", "w") as file:
        for key in "data", "label":
            file[key] = h5py.ExternalLink(linked.name, key)
    before = fingerprint(ModelNet(root=tmp_path), {})
    with h5py.File(linked, "r+") as file:
        file["data"][-1, 0, 0] += 1
    assert fingerprint(ModelNet(root=tmp_path), {})["files"] != before["files"]


def test_hdf5_wins_unless_meshes_are_asked_for(tmp_path):
    write_hdf5(tmp_path / "modelnet10_hdf5")
    write_meshes(tmp_path / "ModelNet10")
    assert len(ModelNet(root=tmp_path).splits.tests["test"]) == 40
    assert len(ModelNet(root=tmp_path, layout="off").splits.tests["test"]) == 10
    with pytest.raises(DataError, match="10 classes, not 40"):
        ModelNet(40, root=tmp_path / "modelnet10_hdf5").load()
    (tmp_path / "modelnet10_hdf5/ply_data_test0.h5").write_bytes(b"\x89HDF")
    with pytest.raises(DataError, match=r"test0.h5.*cut off"):
        ModelNet(root=tmp_path).load()


def test_meshes_are_downloaded_once(tmp_path, monkeypatch):
    write_meshes(tmp_path / "ModelNet40", [f"class{i}" for i in range(40)])
    archive = shutil.make_archive(tmp_path / "served", "zip", tmp_path, "ModelNet40")
    monkeypatch.setattr(download, "fetch", lambda url, to: shutil.move(archive, to))
    (root := tmp_path / "root").mkdir()
    assert len(ModelNet(40, root=root).description.class_names) == 40
    (root / "ModelNet40.zip").unlink()
    assert len(ModelNet(40, root=root).splits.tests["test"]) == 40


def test_meshes_are_sampled_by_area():
    box = trimesh.creation.box((1, 2, 4))
    faces = np.vstack([box.faces, [0, 0, 1]])
    pos = shape_preparation.sample_surface(box.vertices, faces, 20000, np.random.default_rng(0))
    on_side = np.isclose(np.abs(pos), [0.5, 1, 2])
    assert on_side.mean(0) == pytest.approx(np.array([8, 4, 2]) / 14, abs=0.01)
    assert pos[on_side[:, 0], 2].var() == pytest.approx(4**2 / 12, rel=0.03)


def test_the_cache_is_whole_and_never_stale(tmp_path, monkeypatch):
    write_meshes(root := tmp_path / "shapes", ["a", "b"])

    def extent(**settings):
        data = CloudFolder(root=root, cache_dir=tmp_path / "cache", val_fraction=0, **settings)
        return next(cloud for cloud in data.splits.train if cloud.y == 0).pos.std(0).argmax()

    save = np.save

    def interrupt(path, *args, **kwargs):
        save(path, *args, **kwargs)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(np, "save", interrupt)
        with pytest.raises(KeyboardInterrupt):
            extent()
    assert not list((tmp_path / "cache").iterdir())
    assert extent() == 2
    with monkeypatch.context() as patch:
        patch.setattr(shape_preparation, "read_finite", None)
        assert extent() == 2
    assert extent(up="y") == 0
    trimesh.creation.box((1, 10, 1)).export(root / "a/train/a_train.off")
    assert extent() == 1


def test_a_folder_of_small_clouds_with_normals(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(10):
        (folder := tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        pos = np.column_stack([rng.normal(size=(3 + index, 2)), np.zeros(3 + index)])
        pos[:, 2] = pos[:, 0]  # the plane z = x
        extra = np.tile([1, 0, -1, 200 + index], (len(pos), 1))
        np.savetxt(folder / f"{index}.xyz", np.hstack([pos + 5e6, extra]))
    data = CloudFolder(
        root=tmp_path,
        columns=["x", "y", "z", "nx", "ny", "nz", "heat"],
        features=["heat", "NX", "NY", "NZ"],
        **{"up": "y", "val_fraction": 0, "yaw": 180, "stretch": 0.5, "mirror": "xy"},
    )
    assert sorted(labels(data.splits.tests["test"])) == [0, 1]
    heat = torch.cat([cloud.x[:, 0] for cloud in data.splits.train])
    assert (heat.mean(), heat.std(correction=0)) == pytest.approx((0, 1), abs=1e-5)
    for cloud in data.splits.augmented:
        assert (cloud.pos @ cloud.x[0, 1:]).abs().max() < 1e-5


def test_split_folders_above_the_classes(tmp_path):
    for size, split in enumerate(["Train", "val", "test"], 1):
        for name in "ab":
            (tmp_path / split / name).mkdir(parents=True)
            np.save(tmp_path / split / name / "same.npy", np.ones((size, 3)))
    splits = CloudFolder(root=tmp_path).splits
    for size, part in enumerate([splits.train, splits.val, splits.tests["test"]], 1):
        assert [cloud.pos.tolist() for cloud in part] == [[[0, 0, 0]] * size] * 2
    with pytest.raises(DataError, match="at least 2 classes"):
        CloudFolder(root=tmp_path / "val/a").load()


def test_meshes_in_unread_formats_are_named(tmp_path, caplog):
    for name in ("a/1.xyz", "a/2.xyz", "a/2.step", "a/3.GLB", "a/Thumbs.db", "b/1.xyz", "c/1.fbx"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("1 2 3")
    caplog.set_level("INFO")
    with pytest.warns(UserWarning, match=r"left out \(1 \.(glb|fbx), 1 \.(glb|fbx)\).*3\.GLB"):
        CloudFolder(root=tmp_path).read()
    assert "2 of 'a', 1 of 'b'" in caplog.text


def test_two_exports_of_one_shape_are_refused(tmp_path):
    for name in ("a/1.txt", "a/1.xyz", "b/1.txt", "b/2.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("1 2 3")
    with pytest.raises(DataError, match=r"1.txt and 1.xyz seem to be one cloud"):
        CloudFolder(root=tmp_path).load()


def test_pixels_as_points():
    grid, points = Digits(), Digits(view="points", batch_size=3)
    (image, label), cloud = grid.splits.val[0], points.splits.val[0]
    column, row = ((cloud.pos * torch.tensor([1, -1]) + 1) * 4).long().T
    assert torch.equal(cloud.x[:, 0], image[0, row, column])
    assert (cloud.y, cloud.pos.abs().max()) == (label, 7 / 8)
    assert points.description.sizes == {"in_channels": 1, "dim": 2, "out_features": 10}
    batch = next(iter(points.capped(max_points=10).train_dataloader()))
    assert (batch.pos.shape, batch.x.shape, batch.y.shape) == ((30, 2), (30, 1), (3,))


def test_real_meshes_and_hdf5_agree_in_scale_and_axes(data_root):
    def spreads(layout):
        data = ModelNet(root=data_root, layout=layout, max_train_samples=300, val_fraction=0)
        std = torch.stack([cloud.pos.std(0) for cloud in data.splits.train])
        return torch.stack([std[labels(data.splits.train) == c].mean(0) for c in range(10)])

    assert (spreads("off") - spreads("hdf5")).abs().mean() < 0.03
