"""Writers of random valid files, by the formats' specifications and with none of the readers' code.

Each takes a `random.Random`, and gives the file's bytes, its columns and its triangles.
"""

import io
import struct

import laspy
import lazrs
import lzf
import numpy as np

PLY_CODES = {
    "char": "b", "uchar": "B", "short": "h", "ushort": "H", "int": "i", "uint": "I",
    "int8": "b", "uint8": "B", "int16": "h", "uint16": "H", "int32": "i", "uint32": "I",
    "float": "f", "double": "d", "float32": "f", "float64": "d",
}  # fmt: skip
PCD_CODES = {
    "F 4": "f", "F 8": "d", "I 1": "b", "I 2": "h", "I 4": "i", "I 8": "q",
    "U 1": "B", "U 2": "H", "U 4": "I", "U 8": "Q",
}  # fmt: skip


def number(rng, code="f"):
    """One that the type holds exactly."""
    if code in "fd":
        return rng.randint(-(2**20), 2**20) / 64
    bits = min(8 * struct.calcsize("<" + code), 63)
    return rng.randrange(2**bits) - (2 ** (bits - 1) if code.islower() else 0)


def line(rng, *words):
    spell = rng.choice([repr, "{:.14E}".format, "{:+f}".format])
    words = [spell(word) if isinstance(word, float) else str(word) for word in words]
    return (
        rng.choice(["", "", " ", "\t"])
        + rng.choice([" ", "  ", "\t"]).join(words)
        + rng.choice(["", " "])
    )


def joined(rng, lines):
    newline = rng.choice(["\n", "\r\n", "\n\n"])
    return (newline.join(lines) + rng.choice(["", newline])).encode()


def polygons(rng, vertices, count):
    sizes = rng.choice([[3], [4], [3, 4, 7]])
    return [rng.choices(range(vertices), k=rng.choice(sizes)) for _ in range(count)]


def fans(faces):
    return [[face[0], *face[at : at + 2]] for face in faces for at in range(1, len(face) - 1)]


def ply(rng):
    form = rng.choice(["ascii", "binary_little_endian", "binary_big_endian"])
    kinds, vertices = list(PLY_CODES), rng.randint(1, 9)
    faces = polygons(rng, vertices, rng.choice([0, 1, 6]))
    elements = {"vertex": vertices, "face": len(faces), "edge": rng.randint(0, 3), "camera": 1}
    names = ["vertex", "face", *rng.sample(["edge", "camera"], rng.randint(0, 2))]
    header, lines, packed, columns = ["ply", f"format {form} 1.0"], [], b"", {}
    for element in rng.sample(names, len(names)):
        count, properties = elements[element], []
        for name in [*"xyz" * (element == "vertex"), *"abc"[: rng.randint(0, 3)]]:
            kind = rng.choice(kinds)
            sizes = name in "abc" and rng.choice([None, None, [2], [0, 2, 3]])
            rows = [
                [number(rng, PLY_CODES[kind]) for _ in range(rng.choice(sizes or [1]))]
                for _ in range(count)
            ]
            properties.append((name, sizes and rng.choice(kinds[:12]), kind, rows))
            if element == "vertex" and any(rows):
                columns[name] = rows if sizes else [row[0] for row in rows]
        if element == "face" and (faces or rng.random() < 0.5):
            name = rng.choice(["vertex_indices", "vertex_index"])
            properties.append((name, rng.choice(kinds[:12]), rng.choice(kinds[:12]), faces))
        rng.shuffle(properties)
        header += [rng.choice(["comment é end_header", "obj_info 1"]), f"element {element} {count}"]
        for name, length, kind, _ in properties:
            header.append(f"property {f'list {length} ' if length else ''}{kind} {name}")
        for at in range(count):
            words = []
            for _, length, kind, rows in properties:
                words += [(length, len(rows[at]))] if length else []
                words += [(kind, value) for value in rows[at]]
            lines.append(line(rng, *(value for _, value in words)))
            order = ">" if "big" in form else "<"
            packed += b"".join(struct.pack(order + PLY_CODES[k], value) for k, value in words)
    newline = rng.choice(["\n", "\r\n", "\r"])
    body = joined(rng, lines) if form == "ascii" else packed + rng.choice([b"", b"\n", b"\r\n"])
    return newline.join([*header, "end_header", ""]).encode() + body, columns, fans(faces)


def pcd(rng):
    form = rng.choice(["ascii", "binary", "binary_compressed"])
    case, width, height = rng.choice([str.upper, str.lower]), rng.randint(1, 5), rng.randint(1, 3)
    fields = [(case(axis), rng.choice(["F 4", "F 8", "I 4"]), 1) for axis in "xyz"]
    for name in rng.sample(["a", "B", "_", "_"], rng.randint(0, 4)):
        fields.append((name, rng.choice(list(PCD_CODES)), rng.choice([1, 1, 3])))
    rng.shuffle(fields)
    keeps_padding = form == "binary" or rng.random() < 0.5
    stored = [
        (
            name,
            PCD_CODES[kind],
            [[number(rng, PCD_CODES[kind]) for _ in range(count)] for _ in range(width * height)],
        )
        for name, kind, count in fields
        if name != "_" or keeps_padding
    ]
    header = {
        "version": ".7",
        "fields": " ".join(name for name, _, _ in fields),
        "size": " ".join(kind[2] for _, kind, _ in fields),
        "type": " ".join(case(kind[0]) for _, kind, _ in fields),
        "count": " ".join(str(count) for _, _, count in fields),
        "width": width,
        "height": height,
        "viewpoint": "0 0 0 1 0 0 0",
        "points": width * height,
        "data": case(form),
    }
    for key in ("version", "viewpoint", "points", *["count"] * ("3" not in header["count"])):
        if rng.random() < 0.3:
            del header[key]
    cells = [[struct.pack(f"<{len(row)}{code}", *row) for row in rows] for _, code, rows in stored]
    if form == "ascii":
        points = zip(*(rows for _, _, rows in stored), strict=True)
        body = joined(rng, [line(rng, *(v for cell in point for v in cell)) for point in points])
    elif form == "binary":
        body = b"".join(map(b"".join, zip(*cells, strict=True))) + rng.choice(
            [b"", b"\n", bytes(99)]
        )
    else:
        plain = b"".join(map(b"".join, cells))
        packed = lzf.compress(plain, 2 * len(plain) + 16)
        body = struct.pack("<II", len(packed), len(plain)) + packed
    newline = rng.choice(["\n", "\r\n"])
    text = "# .PCD é\n" + "".join(f"{case(key)} {value}{newline}" for key, value in header.items())
    columns = {
        name.lower() if name in "XYZ" else name: [row if len(row) > 1 else row[0] for row in rows]
        for name, _, rows in stored
        if name != "_"
    }
    return text.encode() + body, columns, []


def obj(rng):
    lines, rows, faces = ["# f 1 2 3", "mtllib v.mtl"], [], []
    lengths = rng.choice([[3], [6], [3, 6], [3, 4, 6]])
    for _ in range(rng.randint(1, 3)):
        lines += [rng.choice(["o v", "g f", "usemtl a", "s off"]), "vt 0.5 0.5", "vp 0.5"]
        for _ in range(rng.randint(1, 4)):
            rows.append([number(rng) for _ in range(rng.choice(lengths))])
            lines.append(line(rng, "v", *rows[-1]) + rng.choice(["", "# 1"]))
        for face in polygons(rng, len(rows), rng.randint(0, 3)):
            faces.append(face)
            rest = rng.choice(["", "/1", "//1", "/1/-1"])
            corners = [f"{rng.choice([at + 1, at - len(rows)])}{rest}" for at in face]
            lines.append(line(rng, "f", corners[0], *rng.choice([[], ["\\\n"]]), *corners[1:]))
        lines.append("l 1 1")
    columns = dict(zip("xyz", zip(*rows, strict=False), strict=False))
    for name, at, length in [("column_3", 3, 4), ("red", 3, 6), ("green", 4, 6), ("blue", 5, 6)]:
        if length in map(len, rows):
            columns[name] = [row[at] if len(row) == length else np.nan for row in rows]
    return joined(rng, lines), columns, fans(faces)


def stl(rng):
    rows = [[number(rng) for _ in "xyz"] for _ in range(3 * rng.randint(1, 5))]
    faces = [[at, at + 1, at + 2] for at in range(0, len(rows), 3)]
    if rng.random() < 0.5:
        data = rng.choice([b"", b"solid a\nfacet", b"COLOR=\xff"]).ljust(
            80, rng.choice([b" ", b"\0"])
        )
        data += struct.pack("<I", len(faces))
        for a, b, c in faces:
            data += struct.pack("<12fH", 0, 0, 1, *rows[a], *rows[b], *rows[c], number(rng, "H"))
        data += rng.choice([b"", b"\n", b"\r\n"])
    else:
        name = rng.choice(["", "a vertex loop", "é"])
        lines = [f"solid {name}"]
        for face in faces:
            lines += ["facet normal 0 0 nan", line(rng, "outer", "loop")]
            lines += [*(line(rng, "vertex", *rows[at]) for at in face), "endloop", "endfacet"]
            lines += rng.choice([[], [], ["endsolid", "solid next"]])
        lines.append(f"endsolid {name}")
        data = rng.choice(
            [joined(rng, lines), joined(rng, lines).upper(), " ".join(lines).encode()]
        )
    return data, dict(zip("xyz", zip(*rows, strict=True), strict=True)), faces


def off(rng):
    normal, colour, divisor, dimension = (rng.random() < 0.3 for _ in range(4))
    keyword = "C" * colour + "N" * normal + "4" * divisor + "n" * dimension + "OFF"
    names = [*"xyz", *["nx", "ny", "nz"] * normal, *["red", "green", "blue", "alpha"] * colour]
    rows = [[number(rng) for _ in names] for _ in range(rng.randint(1, 6))]
    stored = [[*(2 * v for v in row[:3]), 2.0, *row[3:]] if divisor else row for row in rows]
    faces = polygons(rng, len(rows), rng.randint(0, 4))
    painted = [(face, [0.5] * rng.choice([0, 0, 3, 4])) for face in faces]
    counts = [*[3] * dimension, len(rows), len(faces), 0]
    if rng.random() < 0.3:
        data = f"{keyword} BINARY\n".encode() + struct.pack(f">{len(counts)}i", *counts)
        data += b"".join(struct.pack(f">{len(row)}f", *row) for row in stored)
        for face, paint in painted:
            layout = f">{len(face) + 2}i{len(paint)}f"
            data += struct.pack(layout, len(face), *face, len(paint), *paint)
    else:
        lines = [keyword if keyword != "OFF" else rng.choice(["OFF", "off", ""]), "# 1 2 3"]
        lines += [line(rng, *row) for row in [counts, *stored]]
        data = joined(rng, lines + [line(rng, len(face), *face, *paint) for face, paint in painted])
    return data, dict(zip(names, zip(*rows, strict=True), strict=True)), fans(faces)


def laz(rng, form=None, chunks=None):
    """`chunks` is their one size, or a list of their sizes, as COPC has them."""
    form = rng.choice([0, 3, 5, 6, 7, 8, 10]) if form is None else form
    chunks = chunks or rng.choice([7, 50_000, [12, 1, 17]])
    las = laspy.create(point_format=form)
    las.add_extra_dim(laspy.ExtraBytesParams("label", "u2"))
    columns = {name: [rng.randrange(999) for _ in range(30)] for name in [*"xyz", "label"]}
    las.x, las.y, las.z, las.label = map(np.array, columns.values())
    if form >= 6:
        las.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("owner", 1, "", b"note")])
    las.write(usual := io.BytesIO(), do_compress=True, laz_backend=laspy.LazBackend.Lazrs)
    usual = usual.getvalue()

    # laspy writes one size of chunk only, so the points are compressed again.
    head = bytearray(usual[: struct.unpack_from("<I", usual, 96)[0]])
    record = head.index(b"laszip encoded") + 52
    struct.pack_into("<i", head, record + 12, -1 if isinstance(chunks, list) else chunks)
    (file := io.BytesIO()).write(head)
    compressor = lazrs.LasZipCompressor(file, lazrs.LazVlr(bytes(head[record:])))
    parts = np.split(las.points.array, np.cumsum(chunks)[:-1])
    for at, part in enumerate(parts):
        if at:
            compressor.finish_current_chunk()
        compressor.compress_many(part.tobytes())
    compressor.done()
    data = bytearray(file.getvalue())
    if form >= 6:
        struct.pack_into("<Q", data, 235, len(data))
        data += usual[-64:]
    return bytes(data), columns, []


WRITERS = {".ply": ply, ".pcd": pcd, ".obj": obj, ".stl": stl, ".off": off, ".laz": laz}
