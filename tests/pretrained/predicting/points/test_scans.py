import warnings
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
import trimesh
from torch import nn
from torch_geometric.data import Data

import zoo
from datamodules import DataError, LabelledScans, SemanticKITTI, read_points
from zoo.cli import main
from zoo.data.points.kitti_layout import RAW_IDS
from zoo.layers import ContinuousConv
from zoo.models import PCCNSegmentation
from zoo.serving.predicting import write_predictions
from zoo.serving.predicting.points.input_checks import sensor_elsewhere
from zoo.serving.trained import TrainedModel
from zoo.tasks import KernelBaseline, Segmentation

pytestmark = pytest.mark.filterwarnings("error::UserWarning:zoo.serving.*")

UTM = np.array([5e5, 5.4e6, 300])


def probabilities(table):
    return table.filter(like="probability_").to_numpy()


def assert_same(table, expected, atol=1e-5):
    assert list(table.label_id) == list(expected.label_id)
    np.testing.assert_allclose(table.probability, expected.probability, atol=atol)


class Local(nn.Module):
    """A point's output depends on those within 0.5, and on no grid."""

    def __init__(self):
        super().__init__()
        self.conv = ContinuousConv(1, 3, dim=3, radius=0.5)

    def forward(self, data):
        return self.conv(data.x, data.pos, data.batch)


def field(count, seed=0):
    rows = np.random.default_rng(seed).uniform(0, [12, 12, 0.5, 4000], (count, 4))
    rows[:, :3] += UTM
    return rows


@pytest.fixture
def survey_data():
    Path("scans").mkdir()
    for seed in range(2):
        rows = field(1500, seed)
        ids = np.array([0, 2, 3, 4, 6])[np.arange(1500) % 5]
        np.savetxt(f"scans/{seed}.txt", np.c_[rows, ids], header="x y z intensity label")
    classes = {"ground": 2, "=plant": [3, 4], "building": 6}
    options = {"features": ["intensity"], "batch_points": 1000, "val_fraction": 0}
    return LabelledScans(root="scans", class_map=classes, ignore=0, **options)


@pytest.fixture
def local(survey_data):
    return TrainedModel.of(Segmentation(Local(), 3), survey_data)


def test_a_kitti_scan_is_predicted_as_the_datamodule_serves_it(
    streets, street_data, scan_file, scan
):
    expected = streets.outputs(street_data.collate([street_data.splits.tests["test"][0]])).mean
    points = torch.from_numpy(scan)
    frame = pd.DataFrame(scan, columns=["X", "Y", "Z", "Intensity"])
    for raw in (
        scan_file,
        scan,
        points,
        frame,
        read_points(scan_file),
        Data(points[:, 3:], pos=points[:, :3]),
    ):
        table = streets.predict(raw, per_class=True)
        np.testing.assert_array_equal(probabilities(table), expected.softmax(1))
    assert list(table.label) == [list(RAW_IDS)[best] for best in expected.argmax(1)]
    assert list(table.label_id) == [RAW_IDS[name][0] for name in table.label]
    assert table.label.nunique() > 1


def test_a_task_built_by_hand_scores_semantickitti_as_its_benchmark_does(streets, street_data):
    trainer = pl.Trainer(logger=False, enable_progress_bar=False)
    (found,) = trainer.test(Segmentation(streets.model, 19), street_data, verbose=False)
    assert found["test_miou"] == pytest.approx(found["test_present_miou"] * 2 / 19)
    assert found["test_miou"] > 0


def test_without_overlap_a_survey_is_predicted_as_the_datamodule_serves_it(survey_data):
    network = PCCNSegmentation(1, 3, width=4, voxels=(0.5, 2), k=4)
    model, expected = TrainedModel.of(Segmentation(network, 3), survey_data), np.zeros((1500, 3))
    survey_data.serve("points", network.transform)
    for batch in survey_data.test_dataloader():
        expected[batch.point_id] = model.outputs(batch).mean.softmax(1)
    table = model.predict(survey_data.files[batch.scan_id[0]], overlap=0, per_class=True)
    np.testing.assert_allclose(probabilities(table), expected, atol=1e-6)
    assert list(table.label_id) == list(np.array([2, 3, 6])[expected.argmax(1)])


@pytest.mark.parametrize("block", [2**22, 700])
def test_overlapping_tiles_agree_with_the_whole_cloud(local, block, monkeypatch):
    rows = field(3000)
    rows[100:110] = rows[100]
    rows[7, 1], rows[8, 3] = np.nan, np.nan
    rows[9, :3] = 0  # a stray point, five million metres from the others
    with pytest.warns(match="2 of its points have a NaN"):
        whole = local.predict(rows, tile_points=3000)
    monkeypatch.setattr("zoo.serving.predicting.points.tiles.BLOCK", block)
    monkeypatch.setattr("zoo.data.points.readers.las.CHUNK", 900)
    with pytest.warns(match="2 of its points have a NaN"):
        tiled, apart = (local.predict(rows, tile_points=400, overlap=share) for share in (1, 0))
    assert_same(tiled, whole)
    assert (abs(apart.probability - whole.probability) > 1e-3).mean() > 0.05
    assert list(np.flatnonzero(whole.label.isna())) == [7, 8]
    assert list(whole.label_id[7:9]) == [0, 0]
    near = np.delete(rows, [7, 8, 9], 0)
    x = (near[:, 3:] - local.preparation.feature_mean) / local.preparation.feature_std
    cloud = Data(torch.tensor(x).float(), pos=torch.tensor(near[:, :3]))
    direct = local.outputs(cloud).mean.softmax(1).amax(1)
    np.testing.assert_allclose(whole.probability.drop([7, 8, 9]), direct, atol=1e-5)


def test_csv_and_ply_keep_the_order_the_coordinates_and_the_attributes(local):
    frame = pd.DataFrame(field(1500), columns=[*"xyz", "intensity"])
    frame["label"], frame["a note"] = np.arange(1500), "=cmd()"
    frame.loc[3, "x"] = np.nan
    frame.to_csv("scan.csv", index=False, na_rep="nan")
    with pytest.warns(match="1 of its points"):
        expected = local.predict("scan.csv")
    for format in (None, "npy", "ply"):
        with pytest.warns(match="1 of its points|only CSV holds text") as told:
            write_predictions(local, ["scan.csv"], Path("out"), format=format)
        assert len(told) == 1 + (format == "ply")
    table = pd.read_csv("out/scan.csv")
    vertices = trimesh.load("out/scan.ply", process=False).metadata["_ply_raw"]["vertex"]["data"]
    for found in (table, pd.DataFrame(vertices)):
        assert_same(found, expected)
        for name in (*"xyz", "intensity", "label"):
            np.testing.assert_allclose(found[name], frame[name], rtol=1e-14)
    assert set(table["a note"]) == {"'=cmd()"}
    names = {2: "ground", 3: "'=plant", 6: "building", 0: ""}
    assert list(table.predicted_label.fillna("")) == [names[raw] for raw in expected.label_id]
    assert len(set(vertices[["red", "green", "blue"]].tolist())) == expected.label_id.nunique()
    assert list(np.load("out/scan.npy")) == list(expected.label_id)


@pytest.mark.parametrize("name", ["rows.npy", "named.npy", "little.ply", "big.ply"])
def test_a_large_file_is_never_read_whole(local, name, monkeypatch):
    rows = field(1000)
    expected, order = local.predict(rows), ">" if name == "big.ply" else "<"
    records = np.rec.fromarrays(rows.T, [(key, f"{order}f8") for key in (*"xyz", "intensity")])
    if name.endswith("npy"):
        np.save(name, np.asfortranarray(rows) if name == "rows.npy" else records)
    else:
        lines = ["ply", f"format binary_{name[:-4]}_endian 1.0", "element vertex 1000"]
        lines += [f"property double {key}" for key in "xyz"] + ["property float64 intensity"]
        Path(name).write_bytes("\n".join([*lines, "end_header\n"]).encode() + records.tobytes())
    monkeypatch.setattr("zoo.data.points.readers.las.CHUNK", 300)
    monkeypatch.setattr("zoo.serving.predicting.points.sources.read_contents", pytest.fail)
    (path,) = write_predictions(local, [name], Path("out"), columns="x,y,z,intensity").written
    found = read_points(path)
    np.testing.assert_array_equal(np.c_[found.pos, found.intensity], rows)
    assert_same(found, expected)


def test_a_mesh_keeps_its_faces(local):
    mesh = trimesh.creation.icosphere(2)
    mesh.export("ball.off")
    write_predictions(local, ["ball.off"], Path("out"), features={"intensity": 2000})
    found = trimesh.load("out/ball.ply", process=False)
    np.testing.assert_array_equal(found.faces, mesh.faces)
    np.testing.assert_allclose(found.vertices, mesh.vertices, atol=1e-9)


def test_label_files_and_a_submission(streets, kitti, scan_file, capsys):
    streets.save("model.safetensors")
    assert main(["predict", "model.safetensors", str(kitti), "--out", "labels"]) == 0
    labels = Path("labels/sequences/08/predictions/000000.label").read_bytes()
    assert list(np.frombuffer(labels, "<u4")) == list(streets.predict(scan_file).label_id)
    assert len(list(Path("labels").rglob("*.label"))) == 8

    for number in range(11, 22):
        (folder := Path(f"set/sequences/{number}/velodyne")).mkdir(parents=True)
        (folder / "000000.bin").write_bytes(scan_file.read_bytes())
    assert main(["predict", "model.safetensors", "set", "--format", "zip"]) == 0
    assert "warning" not in capsys.readouterr().err
    with zipfile.ZipFile("predictions/submission.zip") as archive:
        parts = ("", "predictions/", "predictions/000000.label")
        inner = [f"sequences/{number}/{part}" for number in range(11, 22) for part in parts]
        assert archive.namelist() == ["sequences/", *inner]
        assert archive.read(inner[-1]) == labels

    Path("loose.bin").write_bytes(scan_file.read_bytes())
    with pytest.warns(match=r"also needs the sequences \[12, 13"):
        job = write_predictions(
            streets, ["set/sequences/11", "loose.bin"], Path("few"), format="zip"
        )
    assert [(file.name, "NN/velodyne" in str(error)) for file, error in job.failures] == [
        ("loose.bin", True)
    ]


def test_scans_of_one_name_and_pointcept_folders(local):
    for seed, name in enumerate(("a/room", "b/room")):
        Path(name).mkdir(parents=True)
        np.save(f"{name}/coord.npy", field(900, seed)[:, :3])
        np.save(f"{name}/intensity.npy", field(900, seed)[:, 3])
    job = write_predictions(local, ["a", "b"], Path("out"), format="npy")
    assert not job.failures
    for seed, path in zip(range(2), job.written, strict=True):
        assert list(np.load(path)) == list(local.predict(field(900, seed)).label_id)


def test_another_sensor_unit_axis_and_place_give_the_same_labels(streets, scan):
    scan[:, 3] = (levels := (scan[:, 3] * 255).round()) / 255
    expected, pos = streets.predict(scan), scan[:, :3].astype(float)
    frame = pd.DataFrame(pos, columns=[*"xyz"])
    for intensity in (levels.astype(np.uint8), (levels * 257).astype(">u2")):
        assert_same(streets.predict(frame.assign(intensity=intensity)), expected)
    for brightest in (levels[0], 256, 65535):
        with pytest.raises(DataError, match="remission=intensity/FULL_SCALE"):
            streets.predict(frame.assign(intensity=np.r_[brightest, levels[1:]].astype(np.uint16)))
    other = np.c_[levels * 4, pos[:, [1, 2, 0]] * 1000 + UTM]
    options = {"up": "y", "scale": 0.001, "sensor": UTM, "features": "remission=echo/1020"}
    assert_same(streets.predict(other, columns="echo,x,y,z", **options), expected)


def test_a_survey_without_a_sensor_is_the_same_at_any_altitude(streets, scan):
    with pytest.warns(match="--sensor X,Y,Z"):
        low, high = (streets.predict(scan + np.r_[UTM[:2], z, 0]) for z in (0, 2048))
    assert_same(low, high)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda scan: scan * [0.01, 0.01, 0.01, 1], "--scale"),
        (lambda scan: scan + np.r_[0, 0, 1.73, 0], "its height is"),
        (lambda scan: scan * [1, 1, 1, 0], "its remission is 0"),
    ],
)
def test_input_unlike_the_training_data_is_warned_of(streets, scan, change, message):
    with pytest.warns(match="training data") as told:
        streets.predict(change(scan))
    assert any(message in str(warning.message) for warning in told)


@pytest.mark.parametrize(("unit", "scale"), [(1000, "0.001"), (100, "0.01")])
def test_another_unit_is_refused_with_the_scale_that_fits(streets, scan, unit, scale):
    with pytest.raises(DataError, match=f"--scale {scale}, which makes it 13"):
        streets.predict(scan * [unit, unit, unit, 1])


@pytest.mark.filterwarnings("ignore:.*its (height|range|remission) is")
def test_a_few_points_far_apart_are_not_taken_for_another_unit(streets, scan):
    with pytest.warns(match="points are about"):
        assert len(streets.predict(scan[:4] * [5, 5, 1, 1])) == 4


@pytest.mark.filterwarnings("ignore:.*its (height|range) is")
@pytest.mark.parametrize(("axes", "taken", "up"), [("yzx", "z", "y"), ("zxy", "y", "x")])
def test_a_scan_on_its_side_is_told_its_up_axis(streets, scan, axes, taken, up):
    turned = scan[:, [*map("xyz".index, axes), 3]]
    with pytest.warns(match=f"Give --up {up}"):
        streets.predict(turned, up=taken)


def test_a_lidar_a_few_metres_from_the_origin_is_noticed():
    rng = np.random.default_rng(0)
    angle, distance = rng.uniform(0, 2 * np.pi, 9000), 1.73 / np.tan(rng.uniform(0.03, 0.4, 9000))
    ground = np.c_[distance * np.cos(angle), distance * np.sin(angle), np.full(9000, -1.73)]
    assert sensor_elsewhere(ground) is sensor_elsewhere(ground[ground[:, 0] > 0]) is None
    assert sensor_elsewhere(rng.uniform(0, 40, (9000, 3))) is None
    np.testing.assert_allclose(sensor_elsewhere(ground + np.r_[8, -3, 0]), [8, -3], atol=0.5)


def test_standardised_sensor_features_are_predicted_as_they_were_served(kitti, scan, streets):
    features = streets.preparation.features
    data = SemanticKITTI(root=kitti, features=features, standardise=True, val_fraction=0)
    TrainedModel.of(streets.task, data).save("model.safetensors")
    model, served = zoo.load("model.safetensors"), data.splits.tests["test"][0]
    np.testing.assert_allclose(served.x[:, 0] * 0.14 + 0.28, scan[:, 3], atol=1e-6)
    expected = model.outputs(data.collate([served])).mean.softmax(1).amax(1)
    np.testing.assert_allclose(model.predict(scan)["probability"], expected, atol=1e-5)


def test_a_model_that_has_trained_without_remission_takes_scans_without(kitti, scan):
    data = SemanticKITTI(root=kitti, val_fraction=0, drop_remission=0.2)
    model = TrainedModel.of(Segmentation(PCCNSegmentation(2, 19, width=4, voxels=(1,)), 19), data)
    expected = model.predict(scan, features={"remission": model.preparation.feature_mean[0]})
    assert_same(model.predict(scan[:, :3]), expected)
    with pytest.warns(match="--features remission=FIELD"):
        model.predict(pd.DataFrame(scan, columns=[*"xyz", "echo"]))


@pytest.fixture
def radial(kitti):
    data = SemanticKITTI(root=kitti, val_fraction=0, features=["remission"])
    options = {"voxels": (0.5, 1.5), "k": 4, "radius": 1, "descriptors": False, "radial": True}
    return TrainedModel.of(Segmentation(PCCNSegmentation(1, 19, width=4, **options), 19), data)


def test_radial_kernels_look_from_the_sensor_wherever_a_stray_point_is(radial, scan):
    expected = radial.predict(scan)
    as_served = Data(pos=torch.tensor(scan[:, :3]).float(), x=torch.tensor(scan[:, 3:]).float())
    probability = radial.model(as_served).softmax(1).amax(1).detach()
    np.testing.assert_allclose(expected.probability, probability, atol=1e-5)
    assert_same(radial.predict(np.r_[scan, [[*UTM, 0.5]]])[:-1], expected)
    assert_same(radial.predict(scan + np.r_[UTM, 0], sensor=UTM), expected)


@pytest.mark.parametrize("place", [UTM, [0, 1997, 0], [120, 0, 0]], ids=str)
def test_without_a_sensor_radial_kernels_face_one_way(radial, scan, place):
    survey = scan + np.r_[place, 0]
    with_stray = np.r_[survey, [[*np.add(place, 4500), 0.5]]]
    cases = (survey, None), (survey, len(scan) // 3), (with_stray, None)
    with pytest.warns(match="all kernels face one way.*--sensor X,Y,Z"):
        whole, *others = (radial.predict(s, tile_points=n)[: len(scan)] for s, n in cases)
    for other in others:
        assert (abs(other.probability - whole.probability) > 5e-3).mean() < 0.01


def test_radial_kernels_find_the_sensor_of_a_single_scan_on_a_map(kitti):
    data = SemanticKITTI(root=kitti, val_fraction=0, features=["height", "range"])
    network = PCCNSegmentation(2, 19, width=4, voxels=(0.5, 1), radius=1, radial=True)
    model, rng = TrainedModel.of(Segmentation(network, 19), data), np.random.default_rng(0)
    half = 3 / rng.uniform(0.1, 1, 3000) * np.exp(1j * rng.uniform(0, np.pi, 3000))
    plan = np.r_[half, -half]
    scan = np.c_[plan.real, plan.imag, np.full(6000, -1.73)]
    with pytest.warns(match="taken to stand there"):
        on_map = model.predict(scan + UTM)
    with warnings.catch_warnings(action="ignore"):  # that it is unlike the training scans
        assert_same(on_map, model.predict(scan), atol=1e-3)


def test_a_radial_network_is_fine_tuned_on_a_survey_with_plain_kernels(radial, survey_data):
    radial.save("radial.safetensors")
    options = {"pretrained": "radial.safetensors", "data": {"root": "scans", "val_fraction": 0}}
    task, _ = zoo.from_recipe("scans/pccn-segmentation", **options)
    ours, theirs = (model.unet.encode[0].conv for model in (task.model, radial.model))
    assert not ours.radial
    assert torch.equal(ours.mix.weight, theirs.mix.weight)
    with pytest.raises(DataError, match="radial to false"):
        zoo.from_recipe("scans/pccn-segmentation", **options, model={"radial": True})


def test_tiles_keep_the_surveys_grids_and_cover_what_the_network_sees(survey_data):
    network = PCCNSegmentation(1, 3, width=4, voxels=(0.5, 1.5), k=4, radius=1, descriptors=False)
    model, rows = TrainedModel.of(Segmentation(network, 3), survey_data), field(3000)
    whole, tiled = (model.predict(rows, tile_points=size) for size in (3000, 600))
    apart = model.predict(rows, tile_points=600, overlap=0)
    assert (abs(tiled.probability - whole.probability) > 1e-3).mean() < 0.01
    assert 0.03 < (abs(apart.probability - whole.probability) > 1e-3).mean() < 0.9


def test_a_feature_on_another_scale_is_warned_of(local):
    with pytest.warns(match="its intensity is 1.*e.04.* and the training data's 1.99e"):
        local.predict(field(1500) * [1, 1, 1, 7])


def test_masked_and_big_endian_arrays(local, flow, scan):
    rows = field(300)
    np.save("big.npy", rows.astype(">f8"))
    np.save("named.npy", np.rec.fromarrays(rows.T, [(k, ">f8") for k in (*"xyz", "intensity")]))
    for format in ("csv", "ply"):
        job = write_predictions(
            local, ["big.npy", "named.npy"], Path("out"), format=format, columns="x,y,z,intensity"
        )
        assert not job.failures
        for path in job.written:
            assert_same(read_points(path), local.predict(rows))
    masked = np.ma.array(scan)
    masked[5, 3] = np.ma.masked
    with pytest.warns(match="1 of its points have a NaN"):
        assert list(np.flatnonzero(flow.predict((masked, scan)).flow_x.isna())) == [5]


def test_bad_input_names_its_cause(streets, scan):
    for raw, options, message in [
        (scan[:, :3], {}, "has no 'remission'.*--features remission=FIELD"),
        (np.c_[scan, scan], {}, "has no 'remission'"),
        (scan - 20, {}, "goes from -19.9"),
        (scan * np.nan, {}, "no point without a NaN"),
        (scan[:0], {}, "no points"),
        ([Path("a.bin"), Path("b.bin")], {}, "one scan"),
        (scan, {"features": "remission=echo"}, "no field 'echo'"),
        (scan, {"features": "colour=1"}, "It reads: remission"),
        (scan, {"features": "remission"}, "remission=FIELD"),
        (scan, {"sensor": "1,2"}, "three numbers"),
        (scan, {"scale": 0}, "positive"),
        (scan, {"overlap": -1}, "0 or more"),
        (scan, {"format": "e57"}, "ply, csv"),
    ]:
        with pytest.raises(ValueError, match=message):
            streets.predict(raw, **options)
    np.c_[scan * [1, 1, 1, 255], np.arange(400) % 32].astype("<f4").tofile("five.bin")
    with pytest.raises(DataError, match="--columns"):
        streets.predict("five.bin")


def test_a_twin_labels_every_point_in_thin_samples_with_its_deviation(kitti, scan):
    data = SemanticKITTI(root=kitti, features=["remission"], val_fraction=0, max_points=24)
    network = PCCNSegmentation(1, 19, width=4, voxels=(2,), k=3, descriptors=False)
    twin = KernelBaseline(Segmentation(network, 19), "nngp", ridge=0.1, kinds=["nngp"])
    pl.Trainer(
        max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False
    ).fit(twin, data)
    model, sample = TrainedModel.of(twin, data), data.splits.tests["test"][0]
    table, expected = model.predict(scan[sample.point_id]), model.outputs(data.collate([sample]))
    score, best = expected.mean.max(1)
    np.testing.assert_allclose(table.score, score, atol=1e-6)
    np.testing.assert_allclose(table["std"], expected.std[range(24), best], atol=1e-6)
    whole = model.predict(scan)
    assert (whole["std"] > 0).all()
    assert "probability" not in whole
    assert set(whole.label) <= {"road", "building"}
