import io
import struct
import zlib
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.special import softmax

import zoo
from datamodules import CIFAR10, DataError, Digits
from tests.pretrained.predicting.models import read_csv, run, saved, served
from zoo.cli import main
from zoo.data.images.files import as_levels, drafted, open_image
from zoo.data.in_memory import Source
from zoo.models import MLP, PCCN, ConvNet
from zoo.tasks import Classification

RGB = [3, 8, 8]


def picture(seed=0):
    return np.random.default_rng(seed).integers(0, 256, (8, 8, 3), dtype=np.uint8)


class Small(CIFAR10):
    def prepare_data(self):
        pass

    def read(self):
        x = torch.from_numpy(np.stack([picture(seed) for seed in range(30)])).permute(0, 3, 1, 2)
        rows = torch.arange(30)
        return Source(x, rows % 3, rows[5:], rows[:5], class_names=("=cat", "dog", "-1"))


def probabilities(table):
    return table.filter(like="probability_").to_numpy()


@pytest.mark.parametrize(
    ("network", "options", "arguments"),
    [
        (ConvNet, {}, {"width": 4}),
        (MLP, {"zca": 1e-3}, {"width": 8}),
        (PCCN, {}, {"width": 4, "points": [16, 4], "k": 4, "pooled_levels": 1}),
    ],
)
def test_files_give_what_the_datamodule_gives(tmp_path, network, options, arguments):
    data = Small(**options)
    model = saved(network, data, tmp_path, **arguments)
    for seed in range(5):
        Image.fromarray(picture(seed)).save(tmp_path / f"{seed * 5}.png")
    assert not run(model, tmp_path, out=tmp_path / "out", batch_size=2)
    table, expected = read_csv(tmp_path / "out/predictions.csv"), softmax(served(model, data)[0], 1)
    np.testing.assert_allclose(probabilities(table), expected, atol=1e-6)
    assert np.ptp(expected, axis=0).max() > 1e-4
    assert list(table.file) == [str(tmp_path / f"{seed * 5}.png") for seed in range(5)]
    assert list(table.label.astype(str)) == [["'=cat", "dog", "-1"][i] for i in expected.argmax(1)]


def test_a_twin_of_digits_gives_scores_and_deviations_from_any_input(tmp_path):
    data = Digits(max_train_samples=30, max_test_samples=4)
    model = saved(MLP, data, tmp_path, twin=True, width=64)
    test = data.splits.tests["test"]
    levels = test.x[test.rows][:, 0].numpy()
    images = [Image.fromarray((image * (255 / 16)).round().astype(np.uint8)) for image in levels]
    mean, std = served(model, data)
    for raw in levels, levels.astype(float), torch.tensor(levels[:, None] / 16), images:
        table = model.predict(raw)
        np.testing.assert_allclose(table.filter(like="score_"), mean, atol=1e-5)
        np.testing.assert_allclose(table.filter(like="std_"), std, atol=1e-5)
    assert list(table.columns[:3]) == ["label", "score", "std"]
    with pytest.raises(DataError, match=r"Reshape them to \[4, 1, 8, 8\]"):
        model.predict(levels.reshape(4, 64))


def test_every_mode_and_orientation_gives_the_same_pixels(tmp_path):
    def levels(image, name, **options):
        image.save(tmp_path / name, **options)
        return as_levels(open_image(tmp_path / name), RGB, 255)[0].permute(1, 2, 0).numpy()

    colour, grey = Image.fromarray(picture()), picture()[..., 0]
    turned, exif = colour.transpose(Image.Transpose.ROTATE_90), Image.Exif()
    exif[0x0112] = 6
    palette = colour.quantize(64)
    for image, name, options in [
        (colour.convert("RGBA"), "a.png", {}),
        (colour.convert("CMYK"), "a.tif", {}),
        (turned, "b.png", {"exif": exif}),
        (turned, "b.tif", {"exif": exif}),
        (turned, "b.webp", {"exif": exif, "lossless": True}),
    ]:
        np.testing.assert_array_equal(levels(image, name, **options), picture(), name)
    np.testing.assert_array_equal(levels(palette, "c.gif"), palette.convert("RGB"))
    for image, name in [
        (Image.fromarray(grey), "d.png"),
        (Image.fromarray(grey).convert("LA"), "e.png"),
        (Image.fromarray(grey.astype(np.uint16) * 257), "f.png"),
        (Image.fromarray(grey.astype(np.uint16) * 257), "f.pgm"),
        (Image.fromarray(grey.astype(np.float32) / 255), "g.tif"),
    ]:
        np.testing.assert_array_equal(levels(image, name), np.dstack([grey] * 3), name)
    assert (levels(Image.new("RGBA", (5, 9), (0, 0, 0, 0)), "clear.png") == 255).all()

    ramp = np.broadcast_to(np.linspace(0, 255, 240), (100, 240)).astype(np.uint8)
    small = levels(Image.fromarray(ramp), "wide.jpg", quality=95)
    np.testing.assert_allclose(small[3, :, 0], ramp[0].reshape(8, 30).mean(1), atol=3)


def test_arrays_have_their_channels_first_or_last():
    expected = torch.from_numpy(picture()).permute(2, 0, 1)[None]
    for array in picture(), picture()[None] / 255, expected, expected[0] / 255:
        assert torch.equal(as_levels(array, RGB, 255), expected)
    with pytest.raises(DataError, match="not standardised"):
        as_levels(picture() / 128 - 1, RGB, 255)


@pytest.mark.usefixtures("in_scratch")
def test_the_command_reports_bad_files_and_predicts_the_rest(tmp_path, capsys):
    saved(MLP, Small(), tmp_path, width=8)
    image = Image.fromarray(picture())
    image.save("=1+1.png")
    image.save("pages.tif", save_all=True, append_images=[image])
    image.save("drawing.png", format="EPS")
    (tmp_path / "cut.png").write_bytes((tmp_path / "=1+1.png").read_bytes()[:120])
    (tmp_path / "empty").mkdir()
    assert main(["predict", "model.safetensors", ".", "gone.png", "empty", "--out", "out"]) == 1
    out, errors = capsys.readouterr()
    for message in [
        "cut.png: it is cut off",
        "pages.tif: it holds several frames",
        "drawing.png: it is not an image",
        "gone.png: there is no such file",
        "empty: the folder holds no file",
    ]:
        assert message in errors
    assert "Predicted 1 file into out/predictions.csv; 5 failed." in out
    assert list(read_csv("out/predictions.csv").file) == ["'=1+1.png"]

    assert main(["predict", "model.safetensors", "=1+1.png"]) == 0
    assert main(["predict", "model.safetensors", "=1+1.png", "--steps", "3"]) == 1
    assert "--steps does not apply to a model of images" in capsys.readouterr().err


def test_a_model_whose_inputs_were_transformed_refuses_raw_ones(tmp_path):
    with pytest.warns(UserWarning, match="transform"):
        model = saved(MLP, Small(transform=torch.tanh), tmp_path, width=8)
    with pytest.raises(ValueError, match=r"went through the transform .*tanh"):
        model.predict(picture())


def tiff(values, bits=16, order="<", photometric=1, planar=False, deflate=False, tags=()):
    """The bytes of a TIFF with a strip for each plane, of [rows, columns, channels]."""
    if values.dtype.kind == "f" or bits in (8, 16):
        kind = f"{order}{'f' if values.dtype.kind == 'f' else 'u'}{bits // 8}"
        strips = [
            p.astype(kind).tobytes() for p in (values.transpose(2, 0, 1) if planar else [values])
        ]
    else:
        strips = [np.packbits(values.reshape(-1, 1) >> np.arange(bits)[::-1] & 1).tobytes()]
    strips = [zlib.compress(strip) if deflate else strip for strip in strips]
    sizes, (rows, columns, channels) = [len(strip) for strip in strips], values.shape
    entries = {
        256: [columns], 257: [rows], 258: [bits] * channels, 259: [8 if deflate else 1],
        262: [photometric], 273: np.cumsum([8, *sizes[:-1]]), 277: [channels], 278: [rows],
        279: sizes, 284: [1 + planar], 339: [3 if values.dtype.kind == "f" else 1],
    } | dict(tags)  # fmt: skip
    body, directory = b"".join(strips), struct.pack(f"{order}H", len(entries))
    for tag, numbers in sorted(entries.items()):
        field = struct.pack(f"{order}{len(numbers)}H", *numbers).ljust(4, b"\0")
        if len(field) > 4:
            body, field = body + field, struct.pack(f"{order}I", 8 + len(body))
        directory += struct.pack(f"{order}HHI", tag, 3, len(numbers)) + field
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return head + body + directory + bytes(4)


def png(values):
    """The bytes of a 16-bit PNG."""
    kind = {1: 0, 2: 4, 3: 2, 4: 6}[values.shape[2]]
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    head = b"IHDR" + struct.pack(">IIBB3x", 8, 8, 16, kind)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (head, b"IDAT" + zlib.compress(rows), b"IEND")
    )


def pnm(values, maxval=65535):
    magic = "P6" if values.shape[2] == 3 else "P5"
    return f"{magic} 8 8 {maxval}\n".encode() + values.astype(">u2").tobytes()


def with_alpha(values):
    return np.dstack([values, np.full((8, 8), 65535)])


def deep(bits, channels=3):
    return (picture()[..., :channels] / 255 * (2**bits - 1)).round().astype(np.uint16)


def assert_shows(raw, expected, tmp_path, white=None):
    if isinstance(raw, bytes):
        (tmp_path / "image").write_bytes(raw)
        raw = open_image(tmp_path / "image")
    found = as_levels(raw, RGB, 255, white)[0].permute(1, 2, 0)
    np.testing.assert_array_equal(found, np.broadcast_to(expected, found.shape))


@pytest.mark.parametrize(
    ("channels", "stored"),
    [
        *[(channels, form) for channels in (1, 3) for form in (png, pnm, np.asarray)],
        *[(channels, lambda values: png(with_alpha(values))) for channels in (1, 3)],
        (1, tiff),
        (1, lambda values: Image.fromarray(values[..., 0])),
        (3, lambda values: values.astype(">u2")),
        (3, lambda values: Image.open(io.BytesIO(png(values)))),
        (3, partial(tiff, photometric=2)),
        (3, partial(tiff, photometric=2, order=">", deflate=True)),
        (3, partial(tiff, photometric=2, order=">", planar=True)),
    ],
)
def test_a_16_bit_type_is_asked_for_its_white_unless_the_pixels_need_all_bits(
    tmp_path, channels, stored
):
    expected = picture()[..., :channels]
    assert_shows(stored(deep(16, channels)), expected, tmp_path)
    for bits in (8, 14):
        values = deep(bits, channels)
        assert_shows(stored(values), expected, tmp_path, white=2**bits - 1)
        values[0, 0, 0] = 65535  # a hot pixel
        with pytest.raises(DataError, match="--white"):
            assert_shows(stored(values), expected, tmp_path)


def test_a_header_states_white_however_dark_the_image_is(tmp_path):
    dark = picture()[..., :1] // 4
    values = (dark / 255 * 4095).round().astype(np.uint16)
    for content in (tiff(values, 12), tiff(values, tags={281: [4095]}), pnm(values, 4095)):
        assert_shows(content, dark, tmp_path)
        assert_shows(content, dark, tmp_path, white=16383)  # which is for other files
    assert_shows(pnm(values.repeat(3, 2), 4095), dark, tmp_path)
    assert_shows(png(0 * values), 0, tmp_path)


@pytest.mark.parametrize(
    ("bits", "options"),
    [
        *[(bits, {}) for bits in (1, 2, 4, 8, 12, 16, 32)],
        *[(bits, {"order": ">", "deflate": deflate}) for bits in (8, 16) for deflate in (0, 1)],
    ],
)
def test_a_tiff_in_which_zero_is_white(tmp_path, bits, options):
    shades = deep(min(bits, 8), 1) * (255 // (2 ** min(bits, 8) - 1))
    ink = 1 - shades / 255
    ink = ink if bits == 32 else (ink * (2**bits - 1)).round().astype(int)
    content = tiff(ink, bits, photometric=0, **options)
    assert_shows(content, shades, tmp_path)
    if bits != 12 and not options:  # which Pillow opens by itself
        assert_shows(Image.open(io.BytesIO(content)), shades, tmp_path)


def test_one_value_beyond_a_range_does_not_darken_an_array():
    model = zoo.TrainedModel.of(Classification(MLP(64, 10, width=4)), Digits(view="vector"))
    for white, dtype in (1, float), (16, float), (16, np.uint8), (255, int):
        image = (np.eye(8) * white).astype(dtype)
        expected = probabilities(model.predict(image))
        np.testing.assert_array_equal(expected, probabilities(model.predict(np.eye(8))))
        image[0, 0] += 1
        with pytest.raises(DataError, match="--white"):
            model.predict(image)
        np.testing.assert_array_equal(probabilities(model.predict(image, white=white)), expected)
    with pytest.raises(DataError, match="white is to be 1"):
        model.predict(image, white=1)
    with pytest.raises(DataError, match="masked"):
        model.predict([np.ma.masked_equal(np.eye(8), 1)])


def test_outputs_beyond_the_classes_are_named_as_such():
    network = MLP(64, 12, width=4)
    table = zoo.TrainedModel.of(Classification(network), Digits(view="vector")).predict(np.eye(8))
    assert list(table.columns[-3:]) == [f"probability_{n}" for n in (9, "output_10", "output_11")]


@pytest.mark.parametrize(
    ("size", "orientation"), [((512, 520), 1), ((601, 139), 6), ((515, 777), 3)]
)
def test_a_large_jpeg_is_decoded_small_and_gives_the_same_pixels(tmp_path, size, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(picture()).resize(size).save(file := tmp_path / "large.jpg", exif=exif)
    small = drafted(open_image(file), 8)
    assert 64 <= min(small.size) < 128
    found, whole = (as_levels(image, RGB, 255).float() for image in (small, open_image(file)))
    assert (found - whole).abs().max() <= 3
    file.write_bytes(file.read_bytes()[:-2000])
    with pytest.raises(DataError, match="cut off"):
        as_levels(drafted(open_image(file), 8), RGB, 255)
