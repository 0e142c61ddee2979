"""The unit of a LAS file's coordinates, from the WKT or the GeoTIFF keys in its header."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from zoo.errors import DataError

if TYPE_CHECKING:
    import laspy

FOOT, SURVEY_FOOT = 0.3048, 1200 / 3937
_UNITS = {9001: 1.0, 9002: FOOT, 9003: SURVEY_FOOT}
_MODEL_TYPE, _GEOGRAPHIC, _USER_DEFINED = 1024, 2, 32767
_HORIZONTAL_KEYS, _VERTICAL_KEYS = (3072, 3076, 3077), (4096, 4099, None)
"""Of the coordinate system, of its unit, and of that unit's size where it is user-defined."""

# The projected and vertical systems in feet, in version 10.076 of IOGP's EPSG data set. Many
# writers give only the system's code. "a-b/2" is every second code from a to b.
_SYSTEMS = {
    FOOT: """
        2222-2224 2251-2253 2256 2265-2266 2269-2270 2273 2280-2282 2867-2869 2896-2898 2901
        2909-2910 2913-2914 2921-2923 2992 2994 3080 3359 3361 3479-3483/2 3588 3590 3593 3605 3634
        3636 3644-3648/2 3656 3676 3679 3682 5588 5614 6128-6132 6141 6391 6405-6409/2 6494 6496
        6499 6515 6545 6547 6557-6561/2 6570 6785-6863/2 6868 6885 6887 7119-7127 8050-8051
        8065-8068 8228 8312-8348/2 8897 20050
    """,
    SURVEY_FOOT: """
        2155 2194 2204 2225-2250 2254-2255 2257-2264 2267-2268 2271-2272 2274-2279 2283-2289
        2870-2895 2899-2900 2902-2908 2911-2912 2915-2920 2924-2930 2964-2968 3089 3091 3102 3363
        3365 3404 3417-3438 3441-3446 3451-3459 3485 3487 3490-3512/2 3515-3553/2 3560-3570
        3582-3586/2 3598 3600 3608-3632/2 3640 3642 3650-3654/2 3658-3664/2 3668-3674/2 3677 3680
        3683 3686-3692/2 3696-3700/2 3728-3739 3753-3760 3991-3992 4217 4399-4413 4418-4433
        4438-4439 4455-4457 5623-5625 5646 5654-5655 5702 6200-6202 6358-6360 6411 6413 6416-6438/2
        6441-6479/2 6484-6492/2 6501-6507/2 6510 6517-6543/2 6549-6555/2 6563 6565 6568 6572-6578/2
        6582-6590/2 6593-6609/2 6612-6618/2 6625-6627 6633 6880 6923 6925 6966 6997 7057-7070 7128
        7132 7258-7370/2 7587-7645 8035-8036 8052-8053 8091 8093 8096-8172/2 8177 8180 8182 8185
        8189 8193 8197 8200-8210/2 8213 8216 8220 8224 8226 8380-8384/2 8387 8518-8529 8531
        8533-8536 8538-8540 9748-9749 26729-26760 26766-26787 26791-26799 26801-26803 26811-26813
        26847-26870 32001-32003 32005-32031 32033-32058 32064-32067 32074-32077 32099 32164-32167
        32664-32667
    """,
}
_WKT_TOKEN = re.compile(r'(\w+)\s*[\[(]|([\])])|"([^"]*)"|([^\s,\[\]()"]+)')
_WKT_HORIZONTAL = ("PROJCS", "PROJCRS", "PROJECTEDCRS", "LOCAL_CS", "ENGCRS", "ENGINEERINGCRS")
_WKT_VERTICAL = ("VERT_CS", "VERTCS", "VERTCRS", "VERTICALCRS")
_WKT_GEOGRAPHIC = ("GEOGCS", "GEOGCRS", "GEOGRAPHICCRS")


class _Units(NamedTuple):
    horizontal: float | None = None
    vertical: float | None = None
    is_geographic: bool = False


def metres_per_unit(path: Path, header: "laspy.LasHeader") -> np.ndarray:
    """For x, y and z. Heights with no unit of their own have that of x, and that is else 1."""
    records = [*header.vlrs, *(header.evlrs or ())]
    stated = [_of_wkt(record.string) for record in records if hasattr(record, "string")]
    keys = _of_keys(path, records)
    stated = [*stated, keys] if header.global_encoding.wkt else [keys, *stated]
    horizontal = next((units.horizontal for units in stated if units.horizontal), None)
    vertical = next((units.vertical for units in stated if units.vertical), None)
    # Some writers leave such a record in a projected file.
    fits_degrees = np.abs([header.mins[:2], header.maxs[:2]]).max() <= 360
    if horizontal is None and fits_degrees and any(units.is_geographic for units in stated):
        raise DataError(
            f"{path} has x and y in degrees, which are no lengths. Project it, such as to UTM."
        )
    return np.array([horizontal or 1, horizontal or 1, vertical or horizontal or 1], float)


def _of_keys(path: Path, records: list) -> _Units:
    doubles = [number.value for r in records for number in getattr(r, "doubles", ())]
    keys = {key.id: key.value_offset for r in records for key in getattr(r, "geo_keys", ())}

    def metres(system: int, unit: int, size: int | None) -> float | None:
        if keys.get(unit) == _USER_DEFINED and keys.get(size, len(doubles)) < len(doubles):
            return doubles[keys[size]]
        if keys.get(unit, 0) not in (0, _USER_DEFINED):
            if keys[unit] not in _UNITS:
                raise DataError(
                    f"{path} has the EPSG unit {keys[unit]}, which is neither the metre nor the "
                    "international or the US survey foot. Convert it to metres."
                )
            return _UNITS[keys[unit]]
        code = keys.get(system, 0)
        if code in (0, _USER_DEFINED) or 5000 <= code < 5200:  # a datum's, which has no unit
            return None
        return next((foot for foot in _SYSTEMS if code in _codes(foot)), 1.0)

    is_geographic = keys.get(_MODEL_TYPE) == _GEOGRAPHIC
    is_projected = _HORIZONTAL_KEYS[0] in keys or not is_geographic
    horizontal = metres(*_HORIZONTAL_KEYS) if is_projected else None
    return _Units(horizontal, metres(*_VERTICAL_KEYS), is_geographic)


def _codes(foot: float) -> Iterator[int]:
    for first, last, step in re.findall(r"(\d+)(?:-(\d+))?(?:/(\d))?", _SYSTEMS[foot]):
        yield from range(int(first), int(last or first) + 1, int(step or 1))


@dataclass
class _Node:
    """KEYWORD[values and further nodes], in either version of WKT."""

    keyword: str
    values: list[str] = field(default_factory=list)
    children: list["_Node"] = field(default_factory=list)

    def find(self, keywords: tuple[str, ...]) -> "_Node | None":
        if self.keyword in keywords:
            return self
        inner = (child.find(keywords) for child in self.children if child.keyword != "TARGETCRS")
        return next(filter(None, inner), None)

    def metres(self) -> float | None:
        """The system's own unit or its axes', and not one of its projection's parameters."""
        axes = [
            node for child in self.children if child.keyword == "AXIS" for node in child.children
        ]
        for node in (*self.children, *axes):
            if node.keyword in ("UNIT", "LENGTHUNIT") and len(node.values) > 1:
                name, size = node.values[0], float(node.values[1])
                if size == 1 and re.search("f(oo|ee)t", name, re.IGNORECASE):
                    return SURVEY_FOOT if "us" in name.lower() else FOOT  # only the name was set
                return size
        return None


def _of_wkt(text: str) -> _Units:
    root = _Node("")
    nested = [root]
    for keyword, closing, quoted, word in _WKT_TOKEN.findall(text):
        if keyword:
            nested[-1].children.append(node := _Node(keyword.upper()))
            nested.append(node)
        elif not closing:
            nested[-1].values.append(quoted or word)
        elif len(nested) > 1:
            nested.pop()
    horizontal, vertical = root.find(_WKT_HORIZONTAL), root.find(_WKT_VERTICAL)
    return _Units(
        horizontal.metres() if horizontal else None,
        vertical.metres() if vertical else None,
        not horizontal and bool(root.find(_WKT_GEOGRAPHIC)),
    )
