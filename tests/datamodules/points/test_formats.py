"""Every valid PLY, PCD, OBJ, STL, OFF and LAZ file is read, and a damaged one is a DataError."""

import os
import random
import struct
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import DataError, read_points
from tests.datamodules.points.formats import WRITERS, laz
from zoo.data.points.readers.files import read_contents
from zoo.data.points.readers.las import las_header, las_records
from zoo.data.points.readers.streams import stream

MAP = np.random.default_rng(0).uniform(-5, 5, (4, 3)).round(3) + np.array([500_000, 4_300_000, 9])
XYZ = "property float x\nproperty float y\nproperty float z\n"
PLY = "ply\nformat {} 1.0\nelement vertex 3\n" + XYZ + "{}end_header\n"
FACE = "element face 1\nproperty list char int vertex_indices\n"
PCD = "FIELDS x y z\nPOINTS 3\nDATA {}\n"
ROWS = "0 0 0\n1 0 0\n0 1 0\n"
OBJ = "v 0 0 0\nv 1 0 0\nv 0 1 0\n"
SOLID = (
    "solid\nfacet normal 0 0 1\nouter loop\n" + OBJ.replace("v", "vertex") + "endloop\nendfacet\n"
)


@pytest.mark.parametrize("suffix", WRITERS)
@settings(max_examples=60)
@given(seed=st.integers(0, 2**32))
def test_a_random_valid_file_is_read_back(tmp_path_factory, suffix, seed):
    data, columns, faces = WRITERS[suffix](random.Random(seed))
    (path := tmp_path_factory.getbasetemp() / f"valid{suffix}").write_bytes(data)
    contents = read_contents(path, None, None)
    found = dict(zip("xyz", contents.pos.T, strict=True)) | contents.attributes
    assert found.keys() == columns.keys() or suffix == ".laz"
    for name, values in columns.items():
        np.testing.assert_equal([row.tolist() for row in found[name]], list(values))
    assert ([] if contents.faces is None else contents.faces.tolist()) == faces


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces a cap on memory.")
def test_a_damaged_file_gives_a_result_or_a_data_error(tmp_path, pytestconfig):
    command = [sys.executable, "-m", "tests.datamodules.points.fuzz", tmp_path, "300"]
    threads = {"RAYON_NUM_THREADS": "2"}  # each reserves memory
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath, env=os.environ | threads)


@pytest.mark.parametrize(
    "header",
    [
        "FIELDS X Y Z\nSIZE 4 4 4\nTYPE F F F\nWIDTH 4\nDATA ascii\n",
        PLY.format("ascii", "").replace("3", "4").replace(" x", " X").replace(" y", " Y"),
    ],
)
def test_capital_axes_keep_map_precision(tmp_path, header):
    path = tmp_path / ("a.ply" if header.startswith("ply") else "a.pcd")
    path.write_text(header + "".join(f"{x} {y} {z}\n" for x, y, z in MAP))
    assert read_points(path).pos.tolist() == MAP.tolist()


def test_obj_normals_are_the_vertices_own_only_if_the_faces_say_so(tmp_path):
    path, normals = tmp_path / "a.obj", "vn 1 0 0\nvn 0 1 0\nvn 0 0 1\n"
    path.write_text(f"{OBJ}{normals}f 1//1 2/7/2 3//3")
    assert read_points(path).ny.tolist() == [0, 1, 0]
    path.write_text(f"{OBJ}{normals}f 1//2 2//1 3//3")
    assert "ny" not in read_points(path)


def test_a_ply_is_streamed_as_it_is_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.data.points.readers.las.CHUNK", 2)
    header = "ply\nformat binary_big_endian 1.0\nelement camera 2\nproperty int8 f\n"
    header += f"element vertex 5\nproperty uint16 label\n{XYZ}{FACE.replace('1', '0')}end_header\n"
    rows = b"".join(struct.pack(">H3f", at, at, 2 * at, -at) for at in range(5))
    (path := tmp_path / "a.ply").write_bytes(header.encode() + b"ab" + rows + b"\n")
    found = stream(path, None)
    parts = list(found.chunks())
    assert (found.points, len(parts)) == (5, 3)
    assert np.concatenate([part.pos for part in parts]).tolist() == [
        [i, 2 * i, -i] for i in range(5)
    ]
    assert np.concatenate([part.attributes["label"] for part in parts]).tolist() == [*range(5)]


BINARY = "binary_little_endian"


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.ply", PLY.format(BINARY, "") + "a" * 48, "12 bytes follow"),
        ("a.ply", PLY.format(BINARY, FACE) + "a" * 36 + "\xff", "length -1"),
        ("a.ply", PLY.format(BINARY, FACE) + "a" * 36 + "\3aaaa", "the 1 faces"),
        ("a.ply", PLY.format("ascii", "") + ROWS.replace("\n", " 7\n"), "3 more numbers"),
        ("a.ply", PLY.format("ascii", "") + ROWS.replace("1", "1,5"), "'1,5' is no number"),
        ("a.ply", PLY.format("ascii", FACE) + ROWS + "3 0 1 1.5", "1.5, no whole number"),
        ("a.ply", PLY.format("ascii", "property int x\n") + ROWS, "names 'x' twice"),
        ("a.ply", PLY.format("ascii", "property real a\n") + ROWS, "'real' is none of"),
        ("a.pcd", PCD.format("binary") + "a" * 48, "12 bytes follow"),
        ("a.pcd", PCD.format("ascii") + ROWS.replace("\n", " 7\n"), "3 numbers a point"),
        ("a.pcd", PCD.format("binary_compressed") + "\1\0\0\0\xff\xff\xff\xffa", "36 bytes"),
        ("a.obj", OBJ + "v 1 2", "vertex 4 has 2 numbers"),
        ("a.obj", OBJ + "f 0 1 2", "none of its 3 points"),
        ("a.obj", OBJ + "f 1 2 -", "'-' is no number"),
        ("a.stl", f"{SOLID}endsolid\n{SOLID}", "last solid has no end"),
        ("a.stl", SOLID.replace("1 0 0", "1 0") + "endsolid", "no loop of three"),
        ("a.stl", "solid".ljust(80) + "\2\0\0\0" + "a" * 70, "claims 2 faces"),
    ],
    ids=lambda value: value if len(value) < 30 and value.isprintable() else "",
)
def test_damage_is_named(tmp_path, name, text, cause):
    (tmp_path / name).write_bytes(text.encode("latin-1"))
    with pytest.raises(DataError, match=f"{name}.*{cause}"):
        read_points(tmp_path / name)


def places(data):
    """Where a LAZ file of 32 bytes a point keeps the numbers that readers allocate by."""
    (points,) = struct.unpack_from("<I", data, 96)
    (table,) = struct.unpack_from("<q", data, points)
    record = data.index(b"laszip encoded") + 52
    return {
        "start of points": 96, "records": 100, "extended records": 243, "points": 247,
        "chunk size": record + 12, "item size": record + 36, "start of table": points,
        "chunks": table + 4, "table": table + 8, "layer size": points + 8 + 32 + 4,
    }  # fmt: skip


@pytest.mark.parametrize("chunks", [7, [12, 1, 17]], ids=["fixed", "variable"])
@pytest.mark.parametrize("value", [1, 2**28, 2**32 - 2])
def test_false_sizes_in_a_laz_are_refused_on_opening(tmp_path, chunks, value):
    whole, path = laz(random.Random(0), 6, chunks)[0], tmp_path / "a.laz"
    for at in places(whole).values():
        path.write_bytes(data := whole[:at] + struct.pack("<I", value) + whole[at + 4 :])
        if data != whole:
            with pytest.raises(DataError, match=r"a\.laz"):
                read_points(path) if value == 1 else las_header(path)


@pytest.mark.parametrize("form", [3, 6])
def test_one_huge_chunk_and_a_table_whose_place_is_at_the_end_are_valid(tmp_path, form):
    data, columns, _ = laz(random.Random(0), form, 2**31 - 1)
    at = places(data)["start of table"]
    path = tmp_path / "a.laz"
    path.write_bytes(data[:at] + b"\xff" * 8 + data[at + 8 :] + data[at : at + 8])
    assert read_points(path).label.tolist() == columns["label"]


def test_a_panic_of_the_decompressor_is_a_data_error(tmp_path, monkeypatch):
    def panic(*_):
        raise type("PanicException", (BaseException,), {})("index out of bounds")

    monkeypatch.setattr("laspy.LasReader.read_points", panic)
    (tmp_path / "a.laz").write_bytes(laz(random.Random(0))[0])
    with pytest.raises(DataError, match="index out of bounds"):
        list(las_records(tmp_path / "a.laz"))


def test_a_file_that_unpacks_to_more_than_the_memory_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.runtime.memory.free_bytes", lambda _: 1000)
    (tmp_path / "a.laz").write_bytes(laz(random.Random(0))[0])
    with pytest.raises(DataError, match=r"a\.laz needs .* of memory"):
        read_points(tmp_path / "a.laz")
