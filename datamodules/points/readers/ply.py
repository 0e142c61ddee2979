"""PLY, through trimesh."""

import io
import re
from pathlib import Path

import numpy as np

from datamodules.base import DataError
from datamodules.points.readers.contents import Contents, require_all, require_room, triangulate

_BYTES = {"char": 1, "short": 2, "int": 4, "float": 4, "double": 8}


def ply_header(path: Path) -> tuple[str, int]:
    """Its lines, tidied, and the place in the file where it ends."""
    with path.open("rb") as file:
        found = re.search(rb"(?s)ply\s.*?end_header[ \t]*\r?\n", file.read(2**16))
    if found is None:
        raise DataError(f"{path} is cut off, or no PLY file: it has no whole header")
    # Comments go: trimesh takes the second line for the format, and wants them in UTF-8.
    lines = [" ".join(line.split()) for line in found[0].decode("latin-1").splitlines()]
    header = "".join(f"{line}\n" for line in lines if line and not line.startswith("comment"))
    return header, found.end()


def read_ply(path: Path) -> Contents:
    from trimesh.exchange.ply import load_ply

    header, end = ply_header(path)
    counts = {name: int(count) for name, count in re.findall(r"element (\w+) (\S+)", header)}
    for name, count in counts.items():
        require_room(path, count, 2, "points" if name == "vertex" else f"{name}s")
    if not counts.get("vertex"):
        raise DataError(f"{path} has no points")
    with path.open("rb") as file:
        file.seek(end)
        body = file.read()

    if "format ascii" in header:
        rows = list(filter(bytes.strip, body.splitlines()))
        require_all(path, len(rows), sum(counts.values()), "lines")
        if counts.get("face") and list(counts)[-1] == "face":
            corners, *rest = rows[-1].split()
            require_all(path, min(len(rest), int(corners)), int(corners), "corners in a face")
        body = b"\n".join(rows)
        # Text can hold map coordinates to more digits than the float32 that it declares.
        header = re.sub(r"property float(32)? ([xyz])\n", r"property double \2\n", header)
    elif counts.get("face"):
        header, body = _only_triangles(header, body, counts)
    loaded = load_ply(io.BytesIO(header.encode() + body), fix_texture=False, skip_materials=True)
    vertex = loaded["metadata"]["_ply_raw"]["vertex"]
    columns = {}
    for name, kind in vertex["properties"].items():
        values = vertex["data"][name]
        if values.dtype == object and "," not in kind:
            raise DataError(f"{path} is cut off or damaged: some points lack their {name}")
        values = values["f1"] if values.dtype.names else values  # a list: its length, its items
        columns[name] = values[:, 0] if values.shape[1:] == (1,) else values
    return Contents.from_columns(path, columns, triangulate(loaded.get("faces", [])))


def _only_triangles(header: str, body: bytes, counts: dict[str, int]) -> tuple[str, bytes]:
    """Split binary faces of unequal corner counts, which Blender writes and trimesh refuses."""
    layout = re.search(
        r"element vertex \d+\n((?:property \w+ \S+\n)+)"
        r"element face \d+\nproperty list (?:uchar|uint8) u?int(?:32)? \w+\nend_header",
        header,
    )
    if layout is None or len(counts) != 2:
        return header, body
    sizes = [
        int(bits) // 8 if bits else _BYTES[kind]
        for kind, bits in re.findall(r"property u?([a-z]+)(\d*) ", layout[1])
    ]
    start = at = counts["vertex"] * sum(sizes)
    if len(body) - start == 13 * counts["face"]:
        return header, body
    index = ">i4" if "big_endian" in header else "<i4"
    polygons = []
    for _ in range(counts["face"]):
        polygons.append(np.frombuffer(body, index, body[at], at + 1).tolist())
        at += 1 + 4 * body[at]
    triangles = triangulate(polygons)
    faces = np.empty(len(triangles), [("count", "u1"), ("corners", index, 3)])
    faces["count"], faces["corners"] = 3, triangles
    header = re.sub(r"element face \d+", f"element face {len(faces)}", header)
    return header, body[:start] + faces.tobytes()
