import matplotlib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import font_manager

from zoo.report.pictures import names
from zoo.report.pictures.canvas import STYLE
from zoo.report.pictures.classes import draw_confusion
from zoo.report.pictures.files import pdf_of, picture_of
from zoo.report.pictures.names import font_style, label_of, labels_of

pytestmark = pytest.mark.filterwarnings("error:Glyph")


@pytest.fixture(params=[[], ["STIXGeneral"]], ids=["no font", "a font"])
def installed(request, monkeypatch):
    """A machine with only these fonts. STIX has the hiragana "の", and DejaVu does not."""
    monkeypatch.setattr(names, "_families", lambda: ["DejaVu Sans", "a lost font", *request.param])
    names._family_with.cache_clear()
    yield request.param
    names._family_with.cache_clear()


def test_long_names_keep_what_tells_them_apart():
    long = [f"Customer churned within {days} days" for days in (30, 90)]
    assert labels_of([*long, "Stayed with us for good", "new"]) == [
        "Cus…30 days",
        "Cus…90 days",
        "Stayed with us …",
        "new",
    ]
    assert labels_of(long, 10) == ["Cu…30 days", "Cu…90 days"]


@given(st.lists(st.lists(st.sampled_from([*"ab #1猫\n", "x" * 20]), max_size=5).map("".join)))
def test_labels_are_short_and_distinct(texts):
    labels = labels_of(texts)
    assert len(set(labels)) == len(texts)
    assert all(0 < len(label) <= 21 for label in labels)


def test_other_scripts_are_drawn_or_numbered_and_never_boxes(installed):
    classes = ("猫", "の", "кошка", "tree 木")
    with matplotlib.rc_context(STYLE | font_style(classes)):
        caption, figure = draw_confusion("Confusion.", {"NTK": np.eye(4, dtype=int)}, classes)
        pdf = pdf_of(figure, caption)
        assert (b"STIXGeneral" in pdf, b"/Type3" in pdf) == (bool(installed), False)
        picture_of(figure, caption)
    shown = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert shown == ["#0", "の" if installed else "#1", "кошка", "#3 tree"]
    assert "“#0” is “猫”" in caption
    assert label_of("価格 (円)", 30, "target") == "target"


def test_matplotlibs_font_of_boxes_and_its_formula_fonts_are_no_fallback(monkeypatch):
    own = [
        font
        for font in font_manager.fontManager.ttflist
        if font.fname.startswith(matplotlib.get_data_path())
    ]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", own)
    assert names._families() == ["DejaVu Sans"]
