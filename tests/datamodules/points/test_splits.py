"""Copies stay on one side, and each side has every class that it can."""

import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st

from datamodules import CloudFolder, DataError, LabelledScans
from datamodules.points.labelled_scans import covering
from zoo.data.points.copies import overlap_links, sketch

UTM = np.array([5e5, 5.4e6, 0])


def parts(data):
    return data.splits.train, data.splits.val, data.splits.tests["test"]


def save(path, rows, header="x y z label"):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, rows, "%.6f", header=header)


def scan(seed, labels=(0, 1), count=40):
    pos = np.random.default_rng(seed).uniform(0, 50, (count, 3)).round(3)
    return np.c_[pos + UTM, np.resize(labels, count)]


def stems(data):
    return [{data.files[int(tile.scan_id)].stem for tile in part} for part in parts(data)]


def test_copies_of_a_shape_stay_together_in_any_format_order_place_and_class(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(8):
        cloud = rng.normal(size=(20 + number, 3))  # its size tells which it is
        for copy, rows in enumerate([cloud, cloud[::-1], 25.4 * cloud + UTM]):
            folder = "ab"[(number + (copy == 2)) % 2]
            save(tmp_path / folder / f"{number}-{copy}.xyz", rows, "")

    def sizes(**options):
        data = CloudFolder(root=tmp_path, val_fraction=0.3, **options)
        return [{len(cloud.pos) for cloud in part} for part in parts(data)]

    for seed in range(3):
        found = sizes(seed=seed)
        assert all(found)
        assert sum(map(len, found)) == 8
    assert sum(map(len, sizes(split="random"))) > 8


def test_a_copy_of_a_test_mesh_is_not_trained_on(tmp_path):
    for name, height in {
        "a/train/1.off": 2,
        "a/train/2.obj": 3,
        "a/test/3.stl": 2,
        "b/train/4.off": 2.01,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        trimesh.creation.box([1, 1, height]).export(tmp_path / name)
    assert CloudFolder(root=tmp_path).read().splits.tolist() == ["test", "", "train", "train"]


def test_one_geometry_with_other_features_is_no_copy(tmp_path):
    for number in range(4):
        rows = np.c_[np.eye(3), np.roll([1, 2, 4 + number // 2], number % 2)]
        save(tmp_path / "ab"[number // 2] / f"{number}.txt", rows, "x y z heat")
    assert len(set(CloudFolder(root=tmp_path, features=["heat"]).read().groups)) == 4
    with pytest.raises(DataError, match="copies"):
        CloudFolder(root=tmp_path).read()


def test_a_rare_class_of_shapes_is_in_every_split_and_keeps_its_label(tmp_path):
    for number in range(30):
        name = "common" if number > 2 else "a rare one"
        save(tmp_path / "drawn" / name / f"{number}.xyz", scan(number)[:, :3], "")
        split = "test" if number > 20 else "train"
        save(tmp_path / "given" / split / name / f"{number}.xyz", scan(number)[:, :3], "")
    for seed in range(3):
        data = CloudFolder(root=tmp_path / "drawn", seed=seed)
        assert [{int(cloud.y) for cloud in part} for part in parts(data)] == [{0, 1}] * 3
    assert {int(cloud.y) for cloud in parts(CloudFolder(root=tmp_path / "given"))[2]} == {1}


def test_copies_and_overlapping_tiles_of_a_scan_stay_together(tmp_path):
    for number, name in enumerate("abcd"):
        rows = scan(number, count=100)
        moved = rows[:55][::-1] + np.array([1000, 0, 0, 0])
        for suffix, part in {"west": rows[:55], "east": rows[45:], "moved": moved}.items():
            save(tmp_path / f"{name}-{suffix}.txt", part)
    for seed in range(3):
        found = stems(LabelledScans(root=tmp_path, seed=seed, val_fraction=0.3))
        assert [len({stem[0] for stem in part}) for part in found] == [2, 1, 1]
    for file in tmp_path.glob("[bcd]*"):
        file.unlink()
    with pytest.raises(DataError, match="overlapping parts of one"):
        LabelledScans(root=tmp_path).load()


def test_given_splits_lose_their_copies_and_their_overlaps(tmp_path, caplog):
    for name, rows in {
        "train/a": scan(0),
        "train/b": scan(1)[:30],
        "train/e": scan(2),
        "test/c": scan(0),
        "test/d": scan(1)[20:],
    }.items():
        save(tmp_path / f"{name}.txt", rows)
    assert stems(LabelledScans(root=tmp_path)) == [{"e"}, set(), {"c", "d"}]
    assert "b.txt does with" in caplog.text
    assert stems(LabelledScans(root=tmp_path, split="random", val_fraction=0))[0] == set("abe")
    (tmp_path / "train/e.txt").unlink()
    with pytest.raises(DataError, match="Every training scan shares points"):
        LabelledScans(root=tmp_path).load()


def test_large_scans_overlap_by_their_shared_points():
    pos = np.random.default_rng(0).uniform(0, 99, (60_000, 3)).round(2) + UTM
    cuts = [slice(20_000), slice(18_000, 40_000), slice(39_990, None), slice(50_000, 50_500)]
    sketches = [sketch(pos[cut], pos[cut, :0]) for cut in cuts]
    assert overlap_links(sketches).tolist() == [[0, 1], [2, 3]]


def test_a_rare_class_of_points_is_tested_and_a_single_one_is_trained_on(tmp_path):
    for number in range(10):
        labels = {3: (0, 1, 2), 6: (0, 2), 8: (0, 1, 3)}.get(number, (0, 1))
        save(tmp_path / f"{number}.txt", scan(number, labels))
    for seed in range(5):
        data = LabelledScans(root=tmp_path, seed=seed)
        train, _, test = ({int(y) for tile in part for y in tile.y} for part in parts(data))
        assert (train, test) == ({0, 1, 2, 3}, {0, 1, 2})


@given(st.integers(0, 10**6), st.integers(2, 12))
def test_held_out_scans_take_whole_groups_and_no_class_from_the_rest(seed, count):
    rng = np.random.default_rng(seed)
    groups, has = rng.integers(count, size=count), rng.random((count, 4)) < 0.4
    order, held = rng.permutation(count), int(rng.integers(1, count))
    chosen = covering(order, held, held, groups, has)
    rest = np.setdiff1d(order, chosen)
    assert len(chosen) <= held
    assert not set(groups[chosen]) & set(groups[rest])
    assert (has[rest].any(0) == has.any(0)).all()
    plain = covering(order, held, held, np.arange(count), np.ones_like(has))
    assert plain.tolist() == order[:held].tolist()
