"""Every ordinary kind of image file, and the ways that one can be unusable."""

import sys
import zlib

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from greenroom.models.processors.images import read_image
from greenroom.models.processors.processor import MediaError
from tests.vision import file_of, noise, square

PICTURE = noise(24, 16)
WHITE, ORANGE = (255, 255, 255), (250, 120, 10)
FORMATS = ["PNG", "JPEG", "WEBP", "GIF"]


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "image").write_bytes(data)
        image = read_image(tmp_path / "image")
        assert image.mode == "RGB"
        return np.asarray(image).astype(int)

    return read


def row(mode, *pixels):
    image = Image.new(mode, (len(pixels), 1))
    for x, pixel in enumerate(pixels):
        image.putpixel((x, 0), pixel)
    return image


@pytest.mark.parametrize(("format", "options"), [("PNG", {}), ("WEBP", {"lossless": True})])
def test_a_lossless_file_keeps_every_pixel(read, format, options):
    assert np.array_equal(read(file_of(PICTURE, format, **options)), PICTURE)


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        *(("RGB", format, {}) for format in FORMATS),
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "MPO", {"save_all": True, "append_images": [square("blue")]}),  # As many cameras write a JPEG.
        ("CMYK", "JPEG", {}),
    ],
)
def test_a_colour_is_kept(read, mode, format, options):
    assert np.abs(read(file_of(square(ORANGE).convert(mode), format, **options)) - ORANGE).max() <= 3


@pytest.mark.parametrize(
    ("mode", "value", "format", "grey"),
    [("L", 90, "PNG", 90), ("L", 90, "JPEG", 90), ("1", 1, "PNG", 255), ("I;16", 90 * 257, "PNG", 90)],
)
def test_grey_is_the_same_in_each_channel(read, mode, value, format, grey):
    assert (read(file_of(Image.new(mode, (8, 8), value), format)) == grey).all()


@pytest.mark.parametrize(("format", "options"), [("PNG", {}), ("WEBP", {"lossless": True})])
def test_alpha_shows_white_behind(read, format, options):
    image = row("RGBA", (0, 0, 0, 0), (255, 0, 0, 128), (*ORANGE, 255))
    assert np.array_equal(read(file_of(image, format, **options)), [[WHITE, (255, 127, 127), ORANGE]])


@pytest.mark.parametrize(
    ("image", "format", "options"),
    [
        (row("LA", (0, 0), (90, 255)), "PNG", {}),
        (row("P", (1, 2, 3), (90, 90, 90)), "PNG", {"transparency": 0}),
        (row("P", (1, 2, 3), (90, 90, 90)), "PNG", {"transparency": b"\0\xff"}),
        (row("P", (1, 2, 3), (90, 90, 90)), "GIF", {"transparency": 0}),
        (row("RGB", (1, 2, 3), (90, 90, 90)), "PNG", {"transparency": (1, 2, 3)}),
        (row("L", 7, 90), "PNG", {"transparency": 7}),
        (row("I;16", 700, 90 * 257), "PNG", {"transparency": 700}),
    ],
    ids=lambda x: getattr(x, "mode", None),
)
def test_a_transparent_colour_is_white(read, image, format, options):
    assert np.array_equal(read(file_of(image, format, **options)), [[WHITE, (90, 90, 90)]])


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP"])
def test_an_animation_gives_its_first_frame(read, format):
    data = file_of(square(ORANGE), format, save_all=True, append_images=[square("blue")], lossless=True)
    assert (read(data) == ORANGE).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_it_upright(read, format, orientation):
    stored, (exif := Image.Exif())[0x0112] = read(file_of(PICTURE, format)), orientation
    turned = stored.swapaxes(0, 1) if orientation > 4 else stored
    flipped_axes = [(), (1,), (0, 1), (0,)][(orientation - 1) % 4]
    assert np.array_equal(read(file_of(PICTURE, format, exif=exif)), np.flip(turned, flipped_axes))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_faulty_exif_is_passed_over(read, format):
    assert np.array_equal(read(file_of(PICTURE, format, exif=b"Exif\0\0not a TIFF")), read(file_of(PICTURE, format)))


def test_a_png_may_have_megabytes_of_an_editors_notes(read):
    (notes := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "<rdf:li/>" * 300_000, zip=True)
    assert np.array_equal(read(file_of(PICTURE, pnginfo=notes)), PICTURE)


@pytest.mark.parametrize(
    "data", [b"", b"<svg/>", *(file_of(PICTURE, format) for format in ("TIFF", "BMP", "EPS"))], ids=range(5)
)
def test_no_other_format_is_opened(read, data):
    with pytest.raises(MediaError, match="not a PNG, JPEG, WebP or GIF"):
        read(data)


@pytest.mark.parametrize("format", FORMATS)
def test_a_file_that_is_cut_off_anywhere_is_refused(read, format):
    data = file_of(noise(), format)
    for length in range(1, len(data) - 30, len(data) // 40):
        with pytest.raises(MediaError, match="broken"):
            read(data[:length])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(8193, 8192), (12_000, 12_000), (60_000, 60_000), (70_000, 1)])
def test_too_many_pixels_are_refused_by_the_header_alone(read, size):
    data = file_of(PICTURE)
    header = b"IHDR" + size[0].to_bytes(4) + size[1].to_bytes(4) + data[24:29]
    with pytest.raises(MediaError, match="67,108,864"):
        read(data[:12] + header + zlib.crc32(header).to_bytes(4) + data[33:])


def test_without_pillow_the_extra_is_named(read, monkeypatch):
    data = file_of(PICTURE)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(MediaError, match=r"pip install '\.\[images\]'"):
        read(data)
