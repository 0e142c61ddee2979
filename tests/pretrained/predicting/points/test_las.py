import json
from pathlib import Path

import laspy
import numpy as np
import pandas as pd
import pytest
from laspy.vlrs.vlrlist import VLRList
from torch_geometric.data import Batch

import zoo
from datamodules import DataError, LabelledScans, read_points
from zoo.models import PCCNSegmentation
from zoo.serving.predicting import write_predictions
from zoo.serving.trained import TrainedModel
from zoo.tasks import Segmentation

UTM = np.array([5e5, 5.4e6, 300])
OPTIONS = {"sensor": UTM, "features": "remission=intensity/65535"}
WKT = b'PROJCS["UTM zone 32N",UNIT["metre",1]]\0'
CLASS_NAMES = bytes([2]) + b"bare-earth (1)".ljust(15, b"\0")


def survey(path, scan, point_format=6, wkt=WKT):
    """Every field that is not set here holds random bits."""
    header = laspy.LasHeader(
        point_format=point_format, version="1.4" if point_format > 3 else "1.2"
    )
    header.offsets, header.scales, header.file_source_id = UTM - 0.25, [0.001, 0.002, 0.0005], 77
    header.system_identifier = "scanner"
    header.add_extra_dims(
        [
            laspy.ExtraBytesParams("echo", "i2", "width", [1.0], [0.1], no_data=[-9]),
            laspy.ExtraBytesParams("probability", "u1"),
        ]
    )
    header.vlrs.append(laspy.VLR("LASF_Projection", 2112, "the system", wkt))
    header.vlrs.append(laspy.VLR("LASF_Spec", 0, "classes", CLASS_NAMES))
    las = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(scan), header=header))
    raw = las.points.array.view("u1")
    raw[:] = np.random.default_rng(0).integers(100, size=len(raw))
    las.x, las.y, las.z = (scan[:, :3] + UTM).T
    las.intensity = (scan[:, 3] * 65535).astype("u2")
    if point_format > 3:
        las.evlrs = VLRList([laspy.VLR("owner", 5, "a long note", b"note" * 20000)])
    las.write(path)
    return laspy.read(path)


@pytest.mark.parametrize(
    ("name", "point_format", "format"),
    [("a.las", 3, None), ("a.LAZ", 7, None), ("a.las", 6, "laz"), ("a.laz", 1, "las")],
)
def test_a_survey_keeps_all_that_it_has(streets, scan, name, point_format, format, monkeypatch):
    monkeypatch.setattr("zoo.data.points.readers.las.CHUNK", 150)
    before = survey(name, scan, point_format)
    (path,) = write_predictions(streets, [name], Path("out"), format=format, **OPTIONS).written
    after = laspy.read(path)
    assert after.header.are_points_compressed == (path.suffix == ".laz")
    for field in before.points.array.dtype.names:
        np.testing.assert_array_equal(after.points.array[field], before.points.array[field])
    for key in (
        "scales",
        "offsets",
        "mins",
        "maxs",
        "file_source_id",
        "system_identifier",
        "version",
    ):
        np.testing.assert_array_equal(getattr(after.header, key), getattr(before.header, key))
    np.testing.assert_array_equal(after.echo, before.echo)
    assert after.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs[0].no_data == [-9]
    assert after.vlrs.get("WktCoordinateSystemVlr")[0].string == WKT[:-1].decode()
    assert CLASS_NAMES in path.read_bytes()
    assert [e.record_data for e in after.evlrs or ()] == [b"note" * 20000] * (point_format > 3)

    expected = streets.predict(np.c_[before.xyz, before.intensity / 65535], sensor=UTM)
    assert list(after.label_id) == list(expected.label_id)
    np.testing.assert_allclose(after.predicted_probability, expected.probability, atol=1e-6)
    legend = json.loads(after.vlrs.get_by_id("continuum-zoo")[0].record_data)
    assert legend["label_id"]["road"] == 40


def test_classify_writes_asprs_codes_and_keeps_the_old_ones(streets, scan):
    before = survey("a.las", scan, 1)
    write_predictions(streets, ["a.las"], Path("out"), classify=True, **OPTIONS)
    after = laspy.read("out/a.las")
    codes = {40: 11, 44: 11, 48: 2, 49: 2, 72: 2, 50: 6, 70: 5, 71: 5}
    assert list(after.classification) == [codes.get(raw, 1) for raw in after.label_id]
    assert len(set(after.classification)) > 1
    assert list(after.original_classification) == list(before.classification)
    for flag in ("synthetic", "key_point", "withheld"):  # they share the class's byte
        assert list(after[flag]) == list(before[flag])


def test_an_id_that_five_bits_cannot_hold_is_refused(scan):
    Path("scans").mkdir()
    for height, name in enumerate("ab", 1):
        rows = np.c_[scan[:, :3] * [1, 1, height], np.repeat([2, 64], 200)]
        np.savetxt(f"scans/{name}.txt", rows, header="x y z label")
    network = PCCNSegmentation(0, 2, width=4, voxels=(1,), k=4)
    model = TrainedModel.of(Segmentation(network, 2), LabelledScans(root="scans", val_fraction=0))
    survey("old.las", scan, 1)
    survey("new.las", scan, 6)
    job = write_predictions(model, ["old.las", "new.las"], Path("out"), classify=True)
    assert ["holds 0 to 31" in str(error) for _, error in job.failures] == [True]
    new = laspy.read("out/new.las")
    assert list(new.classification) == list(new.label_id)
    assert [path.name for path in Path("out").iterdir()] == ["new.las"]


def test_other_formats_become_las_and_las_becomes_others(streets, scan, monkeypatch):
    monkeypatch.setattr("zoo.data.points.readers.las.CHUNK", 150)
    frame = pd.DataFrame(np.c_[scan[:, :3] + UTM, scan[:, 3]], columns=[*"xyz", "intensity"])
    frame["user_data"], frame["tree id"] = 7, np.arange(400) * 2**33
    frame.to_csv("a.csv", index=False)
    write_predictions(streets, ["a.csv"], Path("out"), format="las", sensor=UTM)
    las = laspy.read("out/a.las")
    np.testing.assert_allclose(las.xyz, frame[[*"xyz"]], rtol=0, atol=1e-7)
    np.testing.assert_allclose(las.file_intensity, frame.intensity)
    assert (list(las.user_data), list(las.tree_id)) == ([7] * 400, list(frame["tree id"]))
    assert list(las.label_id) == list(streets.predict(frame, sensor=UTM).label_id)

    before = survey("b.las", scan)
    write_predictions(streets, ["b.las"], Path("out"), format="csv", **OPTIONS)
    table = pd.read_csv("out/b.csv")
    np.testing.assert_allclose(table[[*"xyz", "echo"]], np.c_[before.xyz, before.echo], rtol=1e-14)
    assert list(table.label_id) == list(streets.predict("b.las", **OPTIONS).label_id)


FEET = b'COMPD_CS["c",PROJCS["p",UNIT["foot",0.3048]],VERT_CS["v",UNIT["metre",1]]]\0'


def in_feet(path, scan):
    """x and y are, and z is in metres."""
    las = laspy.create(point_format=6)
    las.header.scales = [1e-7] * 3
    las.header.vlrs.append(laspy.VLR("LASF_Projection", 2112, "", FEET))
    las.xyz, las.intensity = scan[:, :3] / [0.3048, 0.3048, 1], scan[:, 3] * 65535
    las.write(path)
    return np.c_[las.xyz * [0.3048, 0.3048, 1], las.intensity / 65535]


def test_feet_are_converted_and_the_output_keeps_them(streets, flow, scan):
    first, second = in_feet("a.las", scan), in_feet("b.las", scan + np.r_[0.1, 0, 0.05, 0])
    (path,) = write_predictions(streets, ["a.las"], Path("out")).written
    found, expected = laspy.read(path), streets.predict(first)
    np.testing.assert_array_equal(found.xyz, laspy.read("a.las").xyz)
    np.testing.assert_allclose(found.probability, expected.probability, atol=1e-5)
    in_memory = streets.predict(Batch.from_data_list([read_points("a.las")]))
    np.testing.assert_allclose(in_memory.probability, expected.probability, atol=1e-4)
    in_metres = flow.predict(("a.las", "b.las")) * [0.3048, 0.3048, 1]
    np.testing.assert_allclose(in_metres, flow.predict((first, second)), atol=1e-5)
    told = streets.predict("a.las", scale=0.3048)  # in the header's place, and not on top of it
    expected = streets.predict(first * [1, 1, 0.3048, 1])
    np.testing.assert_allclose(told.probability, expected.probability, atol=1e-5)


def test_a_users_model_takes_the_unit_and_the_scale_that_it_was_trained_in(scan):
    Path("scans").mkdir()
    for height in (1, 2):
        rows = np.c_[scan * [1, 1, height, 1], np.arange(400) % 2]
        np.savetxt(f"scans/{height}.txt", rows, header="x y z intensity label")
    task = Segmentation(PCCNSegmentation(1, 2, width=4, voxels=(1,), k=4), 2)
    options = {"root": "scans", "features": ["intensity"]}
    TrainedModel.of(task, LabelledScans(**options)).save("model.safetensors")
    model, rows = zoo.load("model.safetensors"), in_feet("a.las", scan)
    expected = model.predict(rows).probability
    np.testing.assert_allclose(model.predict("a.las").probability, expected, atol=1e-5)
    twelve_bits = rows * [1, 1, 1, 4095]
    with pytest.raises(DataError, match="--features intensity=column_3/DIVISOR"):
        model.predict(twelve_bits)
    told = TrainedModel.of(task, LabelledScans(full_scale=4095, **options))
    for found in (
        model.predict(twelve_bits, features="intensity=column_3/4095"),
        told.predict(twelve_bits),
    ):
        np.testing.assert_allclose(found.probability, expected, atol=1e-5)


@pytest.mark.parametrize("name", ["cut.las", "cut.laz"])
def test_a_cut_off_survey_leaves_no_output(streets, scan, name):
    survey(name, scan, 3)
    Path(name).write_bytes(Path(name).read_bytes()[:-300])
    job = write_predictions(streets, [name], Path("out"), **OPTIONS)
    assert [f"{name} is cut off" in str(error) for _, error in job.failures] == [True]
    assert not list(Path("out").iterdir())
