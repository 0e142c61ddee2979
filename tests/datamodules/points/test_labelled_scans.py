import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_lightning import Trainer

from datamodules import DataError, LabelledScans
from zoo.data.points.tiling import tile
from zoo.tasks import Segmentation

COUNT = 230


def scan(number):
    rng = np.random.default_rng(number)
    pos = rng.uniform(0, [100, 100, 5], (COUNT, 3)).round(3) + np.array([5e5, 5.4e6, 0])
    return pos, np.where(pos[:, 2] > 2, 6, 2), pos[:, 2] * 1000


def write(folder, style="field", names="abcd"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ".DS_Store").write_bytes(b"\0")
    for number, name in enumerate(names):
        pos, ids, strength = scan(number)
        pos[3] = np.nan
        if style == "pointcept":
            (folder / name).mkdir()
            for key, array in {"coord": pos, "segment": ids[:, None], "strength": strength}.items():
                np.save(folder / name / key, array)
            continue
        rows, header = np.column_stack([pos, strength]), "x y z strength"
        if style == "field":
            rows, header = np.column_stack([rows, ids]), header + " Classification"
        elif style == "label":
            (folder / "labels").mkdir(exist_ok=True)
            (ids | 7 << 16).astype("<u4").tofile(folder / "labels" / f"{name}.label")
        else:
            np.savetxt(folder / f"{name}{style}", ids, "%d")
        np.savetxt(folder / f"{name}.txt", rows, "%.3f", header=header)
    return folder


def names(data, samples):
    return {data.files[int(cloud.scan_id)].stem for cloud in samples}


@pytest.mark.parametrize("style", ["field", "label", ".labels", "_gt.txt", "pointcept"])
def test_tiles_cover_each_point_once_and_line_up_with_the_file(tmp_path, style):
    data = LabelledScans(
        root=write(tmp_path, style),
        label_suffix=style if style == "_gt.txt" else None,
        class_map={"roof": [6, 7], "ground": 2},
        features=["strength"],
        batch_points=100,
    )
    assert data.description.class_names == ("roof", "ground")
    for loader in (data.val_dataloader(), data.test_dataloader()):
        seen = []
        for batch in loader:
            assert len(batch.pos) <= 100
            pos, ids, strength = (part[batch.point_id] for part in scan(int(batch.scan_id[0])))
            assert np.abs((batch.pos + batch.origin[batch.batch]).numpy() - pos).max() < 1e-4
            assert batch.y.tolist() == (ids == 2).tolist()
            assert np.allclose(batch.x[:, 0], (strength - data.feature_mean) / data.feature_std)
            seen += batch.point_id.tolist()
        assert sorted(seen) == [i for i in range(COUNT) if i != 3]


def test_crops_are_compact_and_reach_across_tiles(tmp_path):
    data = LabelledScans(root=write(tmp_path), batch_points=60, balance=0.5)
    tiles = [set(cloud.point_id.tolist()) for cloud in data.splits.train]
    crops = list(data.splits.augmented)
    assert {len(crop.point_id.unique()) for crop in crops} == {30}
    assert np.mean([crop.pos[:, :2].std() for crop in crops]) < 15  # 29 for a whole scan
    assert not all(any(set(crop.point_id.tolist()) >= own for own in tiles) for crop in crops)
    assert not names(data, crops) & names(data, [*data.splits.val, *data.splits.tests["test"]])


@given(count=st.integers(1, 300), limit=st.integers(1, 80), levels=st.integers(1, 50))
def test_tiling_is_a_partition_even_of_duplicates(count, limit, levels):
    tiles = tile(np.random.default_rng(0).integers(levels, size=(count, 3)), limit)
    assert sorted(np.concatenate(tiles)) == list(range(count))
    assert all(1 <= len(part) <= limit for part in tiles)


def test_split_lists(tmp_path):
    write(tmp_path / "north", names="ab")
    write(tmp_path / "south", names="cde")
    (tmp_path / "train.txt").write_text("\ufeffNorth\r\n\r\n", "utf-8")
    (tmp_path / "val.txt").write_text("south\\c.txt")
    (tmp_path / "test.txt").write_text("d\n")
    data = LabelledScans(root=tmp_path)
    parts = (data.splits.train, data.splits.val, data.splits.tests["test"])
    assert [names(data, part) for part in parts] == [{"a", "b"}, {"c"}, {"d"}]
    for line, cause in (("a", "listed in both"), ("f", "'f' is no scan")):
        (tmp_path / "test.txt").write_text(line)
        with pytest.raises(DataError, match=cause):
            data.load()


@pytest.mark.parametrize("line", ["a", "a.txt", "scans/a.txt"])
def test_lists_beside_the_folder_of_scans_give_the_split(tmp_path, caplog, line):
    write(tmp_path / "scans")
    (tmp_path / "train.txt").write_text("b\nc")
    (tmp_path / "test.txt").write_text(line)
    for lists in (None, {"train": "train.txt", "test": "test.txt"}):
        data = LabelledScans(root=tmp_path, split_lists=lists, val_fraction=0)
        parts = (data.splits.train, data.splits.tests["test"])
        assert [names(data, part) for part in parts] == [{"b", "c"}, {"a"}]
    assert "Left out 1 scans that no list names" in caplog.text


def test_no_scan_and_no_label_file_counts_twice(tmp_path):
    np.save(write(tmp_path / "one") / "a.npy", scan(0)[0])
    with pytest.raises(DataError, match=r"a.npy and a.txt seem to be one cloud.*label_suffix"):
        LabelledScans(root=tmp_path / "one").load()
    for split in ("train", "test"):
        write(tmp_path / "two" / split, names="a")
    write(tmp_path / "two", "label", "a").joinpath("a.txt").unlink()
    with pytest.raises(DataError, match=r"a.label would label both"):
        LabelledScans(root=tmp_path / "two").load()


def test_classes_that_a_split_lacks_are_named(tmp_path, caplog):
    write(tmp_path / "train", ".labels", "a")
    write(tmp_path / "test", ".labels", "b")
    np.savetxt(tmp_path / "test/b.labels", np.resize([2, 9, 0], COUNT))
    LabelledScans(root=tmp_path, ignore=0).load()
    assert "No train scan has the classes ['9']" in caplog.text
    assert "No test scan has the classes ['6'], so they are not scored" in caplog.text


def test_a_scan_whose_labels_are_all_ignored_and_changed_labels(tmp_path):
    write(tmp_path / "train", ".labels", "a")
    write(tmp_path / "test", ".labels", "b")
    assert (LabelledScans(root=tmp_path).splits.augmented[0].y >= 0).all()
    np.savetxt(tmp_path / "train/a.labels", np.zeros(COUNT))
    crop = LabelledScans(root=tmp_path, ignore=[0]).splits.augmented[0]
    assert torch.equal(crop.y, torch.full((COUNT - 1,), -1))
    np.savetxt(tmp_path / "train/a.labels", np.zeros(COUNT - 1))
    with pytest.raises(DataError, match=r"a.labels has 229 labels.*a.txt has 230 points"):
        LabelledScans(root=tmp_path).load()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"class_map": {"a": 2, "b": 3}}, r"a.txt has the ids \[6\]"),
        ({"class_map": {"a": 2, "b": [2, 6]}}, "in another class"),
        ({"class_map": {2: 6, 6: 2}}, "from names to ids"),
        ({"features": ["colour"]}, "a.txt has no field 'colour'.*strength"),
        ({"features": ["classification"]}, "cannot be a feature"),
        ({"label_field": "z"}, "whole numbers"),
        ({"label_suffix": ".gt"}, "a.gt is not beside it"),
    ],
)
def test_bad_settings(tmp_path, settings, cause):
    with pytest.raises(DataError, match=cause):
        LabelledScans(root=write(tmp_path), **settings).load()


def test_a_cache_among_the_scans_is_not_taken_for_more_of_them(tmp_path):
    write(tmp_path)
    for _ in range(2):
        data = LabelledScans(root=tmp_path, cache_dir=tmp_path / "cache")
        assert data.description.class_names
        assert [file.stem for file in data.files] == list("abcd")


def test_a_perfect_prediction_scores_1_where_the_scans_lack_classes(tmp_path):
    class Oracle(torch.nn.Module):
        def forward(self, cloud):
            return torch.eye(4)[(cloud.pos[:, 2] + cloud.origin[0, 2] > 2).long()]

    data = LabelledScans(root=write(tmp_path), class_map={"a": 2, "b": 6, "c": 7, "d": 8})
    trainer = Trainer(logger=False, enable_progress_bar=False)
    for mean_over, expected in {None: 1, "all": 0.5}.items():
        task = Segmentation(Oracle(), 4, mean_over=mean_over)
        assert trainer.test(task, data, verbose=False)[0]["test_miou"] == expected
