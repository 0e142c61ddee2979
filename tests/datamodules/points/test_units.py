"""Feet and metres, the scales of colours and intensities, and features that do not vary."""

import struct
from pathlib import Path

import laspy
import numpy as np
import pytest
import torch

from datamodules import CloudFolder, DataError, LabelledScans
from zoo.data.points.features import standardised, statistics
from zoo.data.points.readers.las import las_header
from zoo.data.points.readers.las_units import metres_per_unit

FOOT, US = 0.3048, 1200 / 3937
GEOGRAPHIC = 'GEOGCS["NAD83",DATUM["N",SPHEROID["GRS",6378137,298.26]],UNIT["degree",0.01745]]'
PLANE = f'PROJCS["NAD83 / Long Island (ftUS)",{GEOGRAPHIC},UNIT["US survey foot",{US}]]'
METRIC = f'PROJCS["UTM",{GEOGRAPHIC},UNIT["metre",1],AXIS["Easting",EAST]]'
WKT2 = """PROJCRS["Oregon [ft]",
    BASEGEOGCRS["NAD83",DATUM["N",ELLIPSOID["GRS",6378137,298.26,LENGTHUNIT["metre",1]]]],
    CONVERSION["c",PARAMETER["False easting",400000,LENGTHUNIT["metre",1]]],
    CS[Cartesian,2], AXIS["easting (X)",east,ORDER[1],LENGTHUNIT["foot",0.3048]]]"""


def records(system):
    if isinstance(system, str):
        return [laspy.VLR("LASF_Projection", 2112, "", system.encode() + b"\0")]
    keys = [(key, 34736 * (key == 3077), 1, value) for key, value in system.items()]
    directory = np.array([(1, 1, 0, len(keys)), *keys], "<u2").tobytes()
    return [
        laspy.VLR("LASF_Projection", 34735, "", directory),
        laspy.VLR("LASF_Projection", 34736, "", struct.pack("<2d", 7, 0.9144)),
    ]


def cloud(seed):
    """Positions in metres, 8-bit colours, and labels."""
    rng = np.random.default_rng(seed)
    return rng.uniform(0, 9, (60, 3)), rng.integers(256, size=(60, 3)), 2 + np.arange(60) % 2


def write_las(path, seed=0, system=None, unit=1, depth=1, echo=5):
    pos, colours, labels = cloud(seed)
    header = laspy.LasHeader(point_format=2)
    header.scales = [1e-6] * 3
    header.add_extra_dim(laspy.ExtraBytesParams("echo", "i2", "", [1.0], [0.1], no_data=[-9]))
    header.vlrs.extend(records(system) if system else [])
    las = laspy.LasData(header)
    las.xyz, las.classification, las.echo = pos / unit, labels, np.resize(echo, 60)
    las.red, las.green, las.blue = colours.T * depth
    path.parent.mkdir(parents=True, exist_ok=True)
    las.write(path)
    return path


def write_ply(path, seed):
    pos, colours, labels = cloud(seed)
    names = ["x", "y", "z", "red", "green", "blue", "label"]
    kinds = ["double"] * 3 + ["uchar"] * 4
    lines = [f"property {kind} {name}" for kind, name in zip(kinds, names, strict=True)]
    header = "\n".join(["ply", "format ascii 1.0", "element vertex 60", *lines, "end_header"])
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, np.c_[pos, colours, labels], "%.9g", header=header, comments="")


def served(kind, root, **options):
    data = kind(root=root, features=["red", "green", "blue"], val_fraction=0, **options)
    clouds = [*data.splits.train, *data.splits.tests["test"]]
    return torch.cat([torch.hstack([cloud.pos, cloud.x]) for cloud in clouds])


@pytest.mark.parametrize(
    ("system", "horizontal", "vertical"),
    [
        (None, 1, 1),
        (METRIC, 1, 1),
        (PLANE, US, US),
        (WKT2, FOOT, FOOT),
        (f'COMPD_CS["c",{PLANE},VERT_CS["NAVD88",UNIT["metre",1]]]', US, 1),
        (f'{METRIC},VERTCS["NAVD_1988",UNIT["Foot",0.3048]]', 1, FOOT),
        (f"BOUNDCRS[SOURCECRS[{WKT2}],TARGETCRS[{GEOGRAPHIC}]]", FOOT, FOOT),
        ({3076: 9002}, FOOT, FOOT),
        ({3072: 26918, 3076: 9003, 4099: 9001}, US, 1),
        ({3072: 32632, 4096: 6360}, 1, US),
        ({3072: 2263, 4096: 5103}, US, US),
        ({3072: 6539, 4096: 5703}, US, 1),
        ({3072: 6538}, 1, 1),
        ({3072: 2992}, FOOT, FOOT),
        ({3072: 32767, 3076: 32767, 3077: 1}, 0.9144, 0.9144),
    ],
)
def test_a_las_header_states_its_units(tmp_path, system, horizontal, vertical):
    path = write_las(tmp_path / "a.las", system=system)
    assert metres_per_unit(path, las_header(path)).tolist() == [horizontal, horizontal, vertical]


@pytest.mark.parametrize(
    ("system", "cause"), [(GEOGRAPHIC, "degrees"), ({1024: 2}, "degrees"), ({3076: 9098}, "9098")]
)
def test_coordinates_that_cannot_become_metres_are_refused(tmp_path, system, cause):
    path = write_las(tmp_path / "a.las", system=system)
    with pytest.raises(DataError, match=cause):
        metres_per_unit(path, las_header(path))


@pytest.mark.parametrize("kind", [LabelledScans, CloudFolder])
def test_files_in_any_unit_and_bit_depth_give_the_same_samples(tmp_path, kind):
    names = [Path(name) for name in ("a/0", "a/1", "b/2", "b/3")]
    for seed, name in enumerate(names):
        write_ply(tmp_path / "plain" / name.with_suffix(".ply"), seed)
    files = [tmp_path / "mixed" / name.with_suffix(".las") for name in names]
    write_ply(files[0].with_suffix(".ply"), 0)
    write_las(files[1], 1, PLANE, US, depth=257)
    write_las(files[2], 2, {3076: 9001, 4099: 9002}, [1, 1, FOOT], depth=257)
    write_las(files[3], 3, depth=257)
    expected = served(kind, tmp_path / "plain")
    torch.testing.assert_close(served(kind, tmp_path / "mixed"), expected)
    assert (served(kind, tmp_path / "mixed", convert_units=False) - expected).abs().max() > 1

    write_las(files[3], 3)  # 8 bits in LAS's 16
    with pytest.raises(DataError, match=r"3.las has values of an open range.*full_scale"):
        served(kind, tmp_path / "mixed")
    torch.testing.assert_close(served(kind, tmp_path / "mixed", full_scale=255), expected)


def test_an_open_range_that_all_files_share_is_not_asked_for(tmp_path):
    for seed in range(2):
        write_las(tmp_path / f"12/{seed}.las", seed, depth=16)
        write_ply(tmp_path / f"8/{seed}.ply", seed)
    torch.testing.assert_close(*(served(LabelledScans, tmp_path / bits) for bits in ("8", "12")))


def test_the_value_for_no_data_is_no_measurement(tmp_path):
    for seed in range(2):
        write_las(tmp_path / f"{seed}.las", seed, echo=[5, 6, 1 - 0.9])
    with pytest.raises(DataError, match="'echo' is NaN or infinite at 20 points"):
        LabelledScans(root=tmp_path, features=["echo"]).load()


def test_a_constant_feature_is_ignored_and_an_offset_keeps_its_digits():
    single = np.float32(0.1) + np.float32(1e-8) * np.float32([0, 1, 0, 1])
    x = np.c_[[7] * 4, [0.3, 0.1 + 0.2] * 2, single, 1.7e9 + np.array([-1, 1, -1, 1]) / 1024]
    mean, std = statistics([x[:1], x[1:]], None)
    assert std.tolist() == pytest.approx([0, 0, 0, 1 / 1024], rel=1e-3, abs=0)
    assert standardised(x[0] + [900, 1, 1, 1 / 512], mean, std).round(3).tolist() == [0, 0, 0, 1]
