import struct
import subprocess
import sys

import laspy
import lzf
import numpy as np
import pytest
import torch
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from pypcd4 import Encoding, PointCloud

from datamodules import DataError, read_points

POS = np.random.default_rng(0).uniform(-40, 40, (60, 3)).round(3)
LABEL = np.arange(60) % 3
MAP = POS + np.array([500_000, 5_400_000, 300])
# A unit square, and a triangle on one of its sides.
HOUSE = "0 0 0\n1 0 0\n1 1 0\n0.5 2 0\n0 1 0\n"
PLY_HEADER = (
    "ply\nformat {} 1.0\ncomment é\nelement vertex 5\nproperty float x\nproperty float y\n"
    "property float z\nelement face 2\nproperty list uchar int vertex_indices\nend_header\n"
)


def lines(pos, separator=" "):
    return "".join(
        separator.join(map(str, [*p, c])) + "\n" for p, c in zip(pos, LABEL, strict=True)
    )


def write(path, pos=POS):
    """60 points with a label each, in the format that the name says."""
    kind = path.stem
    if path.suffix in (".las", ".laz"):
        las = laspy.create(point_format=3)
        las.header.scales, las.header.offsets = [0.001] * 3, pos.min(0).round()
        las.add_extra_dim(laspy.ExtraBytesParams("label", "u2"))
        las.x, las.y, las.z, las.label = *pos.T, LABEL
        las.write(path)
    elif path.suffix == ".pcd":
        kinds = [np.float64] * 3 + [np.uint32]
        cloud = PointCloud.from_points([*pos.T, LABEL], ["x", "y", "z", "label"], kinds)
        cloud.save(path, Encoding(kind))
    elif path.suffix == ".ply":
        real = "float" if kind == "ascii" else "double"
        header = f"ply\nformat {kind} 1.0\nelement vertex 60\n"
        header += "".join(f"property {real} {axis}\n" for axis in "xyz")
        order = ">" if "big" in kind else "<"
        rows = b"".join(struct.pack(f"{order}3dH", *p, c) for p, c in zip(pos, LABEL, strict=True))
        body = lines(pos).encode() if kind == "ascii" else rows
        path.write_bytes(f"{header}property ushort label\nend_header\n".encode() + body)
    elif path.suffix == ".npy":
        np.save(path, np.rec.fromarrays([*pos.T, LABEL], names="x,y,z,label"))
    else:
        path.write_text("x,y,z,label\n" + lines(pos, ","))
    return path


FORMATS = [
    *("a.las", "a.laz", "ascii.pcd", "binary.pcd", "binary_compressed.pcd", "ascii.ply"),
    *("binary_little_endian.ply", "binary_big_endian.ply", "a.npy", "a.csv"),
]


@pytest.mark.parametrize("name", FORMATS)
def test_map_coordinates_keep_their_millimetres_and_attributes(tmp_path, name):
    cloud = read_points(write(tmp_path / name, MAP))
    assert np.abs(cloud.pos.numpy() - MAP).max() < 1e-6
    assert (cloud.label + 1).tolist() == (LABEL + 1).tolist()


@pytest.mark.parametrize("name", FORMATS)
def test_empty_and_cut_off_files_are_named(tmp_path, name):
    path = write(tmp_path / name)
    whole = path.read_bytes()
    for size in (0, 9, len(whole) - 20 if name != "a.csv" else len(whole) - 8):
        path.write_bytes(whole[:size])
        with pytest.raises(DataError, match=f"{name}.*(empty|cut off|no points)"):
            read_points(path)


@pytest.mark.parametrize("name", FORMATS[:-1])
def test_a_claim_of_billions_of_points_is_refused(tmp_path, name):
    path = write(tmp_path / name)
    data = path.read_bytes()
    if path.suffix in (".las", ".laz"):
        data = data[:107] + struct.pack("<I", 4 * 10**9) + data[111:]
    for old in (b"POINTS 60", b"vertex 60"):
        data = data.replace(old, old + b"00000000")
    path.write_bytes(data.replace(b"(60,), }        ", b"(6000000000,), }"))
    with pytest.raises(DataError, match=f"{name}.*(claims .,000,000,000|cut off)"):
        read_points(path)


@pytest.mark.parametrize("name", FORMATS[2:])
def test_nan_points_are_counted_and_the_rest_line_up(tmp_path, name, caplog):
    pos = POS.copy()
    pos[[0, 7], 1] = np.nan
    cloud = read_points(write(tmp_path / name, pos))
    assert "left out 2 of 60" in caplog.text
    assert (cloud.points_in_file, len(cloud.pos), cloud.pos.dtype) == (60, 58, torch.float32)
    assert np.allclose(cloud.pos, POS[cloud.point_id])
    assert cloud.label.tolist() == LABEL[cloud.point_id].tolist()


def binary_house():
    vertices = np.array(HOUSE.split(), "<f4").tobytes()
    faces = struct.pack("<B4iB3i", 4, 0, 1, 2, 4, 3, 2, 3, 4)
    return PLY_HEADER.format("binary_little_endian").encode() + vertices + faces


OBJ_HOUSE = "".join(f"v {line}\n" for line in HOUSE.splitlines())
MESHES = {
    "glued.off": f"OFF5 1 0\n{HOUSE}5 0 1 2 3 4",
    "comments.OFF": f"\ufeffOFF # a\n# b\n5 2 0\n\n{HOUSE}4 0 1 2 4 255 0 0 # c\n3 2 3 4\n",
    "crlf.off": f"OFF\n5 3 0\n{HOUSE}3 0 1 2\n3 0 2 4\n3 2 3 4".replace("\n", "\r\n"),
    "flat_face.off": f"OFF\n5 3 0\n{HOUSE}5 0 1 2 3 4\n3 0 0 1\n2 0 1\n",
    "a.obj": f"# a\n{OBJ_HOUSE}vt 0 0\nusemtl a\nf 1/1 2/1 3/1 5/1\ng b\nf -3 -2 -1",
    "ascii.ply": f"{PLY_HEADER.format('ascii')}{HOUSE}4 0 1 2 4\n\n3 2 3 4".replace("\n", "\r\n"),
    "five.ply": f"{PLY_HEADER.format('ascii')}{HOUSE}5 0 1 2 3 4\n5 0 0 0 0 0\n",
    "mixed.ply": binary_house(),
}


@pytest.mark.parametrize("name", MESHES)
def test_meshes_as_people_write_them(tmp_path, name):
    data = MESHES[name]
    (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    mesh = read_points(tmp_path / name)
    assert mesh.pos.flatten().tolist() == [float(word) for word in HOUSE.split()]
    assert trimesh.Trimesh(mesh.pos, mesh.face.T, process=False).area == pytest.approx(1.5)


@pytest.mark.parametrize("kind", ["stl", "stl_ascii", "obj", "ply", "off"])
def test_a_box_from_trimesh_whole_and_cut_off(tmp_path, kind):
    path = tmp_path / f"box.{kind[:3]}"
    trimesh.creation.box((1, 2, 3)).export(path, kind)
    mesh = read_points(path)
    assert trimesh.Trimesh(mesh.pos, mesh.face.T).volume == pytest.approx(6)
    path.write_bytes(path.read_bytes().rstrip()[: -12 if "ascii" in kind else -3])
    with pytest.raises(DataError, match=r"box.*cut off"):
        read_points(path)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.off", f"OFF\n5000000000 1 0\n{HOUSE}", "claims 5,000,000,000"),
        ("a.off", f"OFF\n5 2 0\n{HOUSE}3 0 1 2\n", "cut off"),
        ("a.off", f"OFF\n5 1 0\n{HOUSE}3 0 1 5\n", "none of its 5 points"),
        ("a.txt", "1 2\n3 4 5\n", "two numbers"),
        ("a.txt", "1 2 3\n4 five 6\n", "y is 'five'"),
        ("a.txt", "nan nan nan\n", "no points that are not NaN"),
        ("a.csv", "id,e,n,h\n1,2,3,4\n", "does not name x, y and z"),
        ("a.csv", "1.5;2,5;3,5\n", "no number"),
        ("a.pts", "3\n1 2 3\n4 5 6\n", "claims 3 points"),
        ("a.csv", "1,2,3\n#DIV/0!,5,6\n", "x is '#DIV/0!'"),
        ("a.csv", "x,y,z,i\none,two,3,4\n1,2,3,4\n", "x is 'one'"),
        ("a.e57", "1 2 3", "no known format"),
    ],
)
def test_bad_text(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(DataError, match=f"{name}.*{cause}"):
        read_points(tmp_path / name)


@given(
    separator=st.sampled_from([" ", "   ", "\t", ",", ", ", ";"]),
    newline=st.sampled_from(["\n", "\r\n", "\n\n"]),
    title=st.sampled_from(["", "\ufeff", "Survey of 3 May\n", "# 1 2 3\n"]),
    header=st.sampled_from(["x y z label", "//X Y Z label", "Easting Northing Elevation label"]),
    comma=st.booleans(),
)
def test_text_as_people_save_it(tmp_path_factory, separator, newline, title, header, comma):
    body = lines(POS, separator)
    body = body.replace(".", ",") if comma and "," not in separator else body
    path = tmp_path_factory.mktemp("text") / "a.txt"
    text = f"{title}{header.replace(' ', separator)}\n{body}"
    path.write_text(text.replace("\n", newline), "utf-8", newline="")
    cloud = read_points(path)
    assert np.allclose(cloud.pos, POS)
    assert cloud.label.tolist() == LABEL.tolist()


@pytest.mark.parametrize("first", ["#N/A,2,3,0", ",,,0", "n/a\t2\t3\t0", "NaN NaN NaN 0"])
def test_a_missing_first_point_keeps_its_place(tmp_path, first):
    separator = next(mark for mark in ",\t " if mark in first)
    (tmp_path / "a.txt").write_text(f"{first}\n{lines(POS, separator)}")
    assert read_points(tmp_path / "a.txt").point_id.tolist() == list(range(1, 61))


def test_columns_can_be_named(tmp_path):
    np.save(tmp_path / "a.npy", np.column_stack([LABEL, POS]))
    cloud = read_points(tmp_path / "a.npy", columns=["pos", "x", "y", "z"])
    assert np.allclose(cloud.pos, POS)
    assert cloud.file_pos.tolist() == LABEL.tolist()


def test_a_transposed_array_is_not_read_as_three_points(tmp_path):
    np.save(tmp_path / "a.npy", POS.T)
    with pytest.raises(DataError, match=r"a.npy holds \[3, 60\].*Transpose"):
        read_points(tmp_path / "a.npy")


def test_pickled_arrays_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}], object))
    with pytest.raises(DataError, match="plain numbers"):
        read_points(tmp_path / "a.npy")


@pytest.mark.parametrize("count", [59, 60])  # 60 points of five floats are also 75 of four
@pytest.mark.parametrize("top", [1, 255])
def test_five_floats_a_point_must_be_declared(tmp_path, count, top):
    rows = np.column_stack([POS * [1, 1, 0.05], np.linspace(0, top, 60), LABEL]).astype("<f4")
    rows[:count].tofile(path := tmp_path / "a.bin")
    with pytest.raises(DataError, match=r"a.bin.*floats_per_point=5"):
        read_points(path)
    assert np.array_equal(read_points(path, floats_per_point=5).pos, rows[:count, :3])
    rows[:count, :4].tofile(path)
    assert np.array_equal(read_points(path).remission, rows[:count, 3])


def test_compressed_pcd_with_colour_and_a_field_of_several_numbers(tmp_path):
    pos, pairs = np.zeros((3, 40), "<f4"), np.arange(80, dtype="<f4").reshape(40, 2)
    plain = pos.tobytes() + np.full(40, 0x010203, "<u4").tobytes() + pairs.tobytes()
    packed = lzf.compress(plain)
    header = b"FIELDS x y z rgb pair\nSIZE 4 4 4 4 4\nTYPE F F F F F\nCOUNT 1 1 1 1 2\n"
    header += b"WIDTH 40\nPOINTS 40\nDATA binary_compressed\n"
    (tmp_path / "a.pcd").write_bytes(header + struct.pack("<II", len(packed), len(plain)) + packed)
    cloud = read_points(tmp_path / "a.pcd")
    assert np.array_equal(cloud.pair, pairs)
    assert (cloud.red[0], cloud.green[0], cloud.blue[0]) == (1, 2, 3)


def test_a_missing_library_names_the_extra(tmp_path, monkeypatch):
    path = write(tmp_path / "a.las")
    monkeypatch.setitem(sys.modules, "laspy", None)
    with pytest.raises(DataError, match=r"continuum-zoo\[formats\]"):
        read_points(path)


def test_importing_datamodules_loads_no_slow_library():
    check = "import datamodules, sys; assert not {'torch_geometric', 'trimesh'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize(
    ("name", "points", "attribute"),
    [
        ("bun0.pcd", 397, "curvature"),
        ("bunny-x.txt", 8171, "pos"),
        ("chair_0214.txt", 10000, "column_5"),
        ("glued_header.off", 700, "face"),
        ("lamppost.pcd", 1771, "pos"),
        ("milk_color.pcd", 13704, "red"),
        ("simple.las", 1065, "classification"),
        ("sphere.ply", 2929, "pos"),
    ],
)
def test_real_files(data_root, name, points, attribute):
    cloud = read_points(data_root / "formats" / name)
    assert len(cloud.pos) == points
    assert attribute in cloud
