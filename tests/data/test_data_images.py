import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from art_vit.data import DataError, open_dataset, prepare_image

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)


def shown(path, shape=(3, 6, 8)):
    return open_dataset(path).load([0], shape)[0].transpose(1, 2, 0) * 255


@pytest.mark.parametrize("size", [(50, 37), (37, 50), (9, 11), (101, 33)])
@pytest.mark.parametrize("target", [(16, 16), (16, 24), (23, 10)])
@pytest.mark.parametrize("crop_pct, interpolation", [(1.0, "bicubic"), (0.875, "bilinear"), (1.15, "nearest")])
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_resizing_gives_the_pixels_of_timm(size, target, crop_pct, interpolation, crop_mode):
    from timm.data import create_transform

    image = Image.fromarray(np.random.default_rng(1).integers(0, 256, (*size, 3), dtype=np.uint8))
    options = {"crop_pct": crop_pct, "interpolation": interpolation, "crop_mode": crop_mode}
    expected = create_transform((3, *target), mean=(0, 0, 0), std=(1, 1, 1), **options)(image).numpy()
    actual = prepare_image(image, (3, *target), **options)
    assert actual.dtype == np.float32
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_a_border_has_the_models_mean_colour(tmp_path, dtype):
    np.savez(tmp_path / "a.npz", x=np.zeros((1, 4, 16), dtype))
    (image,) = open_dataset(tmp_path / "a.npz").load([0], (3, 8, 8), crop_mode="border", crop_fill=(0.2, 0.4, 0.6))
    expected = np.float32([0.2, 0.4, 0.6])[:, None, None] * np.float32([1, 1, 1, 0, 0, 1, 1, 1])[:, None]
    np.testing.assert_allclose(image, np.broadcast_to(expected, image.shape), atol=1e-6)


def test_an_image_of_the_right_size_is_not_cropped():
    actual = prepare_image(Image.fromarray(PIXELS), (3, 6, 8), crop_pct=0.5)
    np.testing.assert_allclose(actual, PIXELS.transpose(2, 0, 1) / 255, atol=1e-7)


def test_one_channel_is_the_luma():
    actual = prepare_image(Image.fromarray(PIXELS), (1, 6, 8))
    np.testing.assert_allclose(actual[0] * 255, PIXELS @ [0.299, 0.587, 0.114], atol=0.51)


@pytest.mark.parametrize(
    "mode, colour, suffix, expected",
    [
        ("L", 90, "png", (90, 90, 90)),
        ("1", 1, "png", (255, 255, 255)),
        ("LA", (0, 51), "png", (204, 204, 204)),
        ("RGBA", (255, 0, 0, 51), "png", (255, 204, 204)),
        ("CMYK", (255, 0, 0, 0), "JPEG", (0, 255, 255)),
        ("P", (10, 200, 30), "gif", (10, 200, 30)),
        ("I;16", 257 * 100, "png", (100, 100, 100)),
        ("I;16", 257 * 100, "pgm", (100, 100, 100)),
        ("F", 0.2, "tiff", (51, 51, 51)),
    ],
)
def test_modes_look_as_in_a_viewer(tmp_path, mode, colour, suffix, expected):
    Image.new(mode, (16, 12), colour).save(tmp_path / f"a.{suffix}")
    np.testing.assert_allclose(shown(tmp_path), np.broadcast_to(expected, (6, 8, 3)), atol=1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_32_bit_files_of_0_to_255_are_not_black(tmp_path, dtype):
    Image.fromarray(PIXELS[..., 0].astype(dtype)).save(tmp_path / "a.tiff")
    np.testing.assert_allclose(shown(tmp_path)[..., 0], PIXELS[..., 0], atol=1e-3)


def write_png(path, size, colour_type, depth=8, rows=b""):
    chunks = [b"IHDR" + struct.pack(">IIBB3x", *size, depth, colour_type), b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


@pytest.mark.parametrize("colour_type, channels", [(0, 1), (2, 3)])
@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_fewer_bits_in_a_16_bit_png_are_refused(tmp_path, bits, colour_type, channels):
    pixels = (PIXELS[..., :channels].astype(int) << (bits - 8)).astype(">u2")
    write_png(tmp_path / "scan.png", (8, 6), colour_type, 16, b"".join(b"\0" + row.tobytes() for row in pixels))
    if bits == 16:
        np.testing.assert_allclose(shown(tmp_path)[..., :channels], PIXELS[..., :channels], atol=1)
        return
    with pytest.raises(DataError, match=r"scan\.png.*no value above 4095"):
        shown(tmp_path)


def test_a_tiff_that_states_its_12_bits_is_read_by_them(tmp_path):
    grey = PIXELS[..., 0]
    Image.fromarray(grey.astype(np.uint16) * 16).save(tmp_path / "scan.tiff", tiffinfo={281: 4095})
    np.testing.assert_allclose(shown(tmp_path)[..., 0], grey, atol=1)


@pytest.mark.parametrize("colour_type", [0, 2, 6])
def test_a_png_too_large_to_decode_is_refused_from_the_header(tmp_path, colour_type):
    write_png(tmp_path / "huge.png", (17_000, 17_000), colour_type)
    with pytest.raises(DataError, match=r"huge\.png.*128,000,000"):
        shown(tmp_path)


def test_a_transparent_palette_entry_is_white(tmp_path):
    Image.new("P", (8, 6), (10, 200, 30)).save(tmp_path / "a.png", transparency=0)
    assert (shown(tmp_path) == 255).all()


def test_a_leftover_rgb_profile_on_cmyk_is_ignored(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.new("CMYK", (8, 6), (0, 255, 0, 0)).save(tmp_path / "a.jpg", icc_profile=profile)
    np.testing.assert_allclose(shown(tmp_path)[0, 0], (255, 0, 255), atol=1)


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
def test_exif_rotation_is_applied_once(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    np.testing.assert_allclose(shown(tmp_path), PIXELS, atol=1e-3)


@pytest.mark.parametrize("length", [0, 20, -40])
def test_a_corrupt_image_is_named(tmp_path, length):
    path = tmp_path / "broken.png"
    Image.fromarray(PIXELS).save(path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(DataError, match=r"broken\.png.*Replace or remove"):
        shown(tmp_path)


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photograph_passes(tmp_path):
    encoded = io.BytesIO()
    Image.new("L", (16, 16), 128).save(encoded, "JPEG")
    # The decoder fills the missing blocks with mid-grey, which saves the test from encoding them.
    small, large = (b"\xff\xc0\x00\x0b\x08" + struct.pack(">HH", *size) for size in ((16, 16), (12240, 16320)))
    assert small in encoded.getvalue()
    (tmp_path / "a.jpg").write_bytes(encoded.getvalue().replace(small, large))
    limit = Image.MAX_IMAGE_PIXELS
    np.testing.assert_allclose(shown(tmp_path), 128, atol=1)
    assert limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [18_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    path = tmp_path / "huge.png"
    Image.new("L", (1, 1)).save(path)
    png = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    path.write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(DataError, match=r"huge\.png.*300,000,000 pixels"):
        shown(path)


def test_a_sliver_is_not_blown_up(tmp_path):
    Image.new("L", (1, 50_000)).save(tmp_path / "sliver.png")
    with pytest.raises(DataError, match=r"sliver\.png.*Crop it"):
        shown(tmp_path, (3, 224, 224))


@pytest.mark.parametrize(
    "shape, options, message",
    [((6, 8, 3), {}, "channels"), ((3, 6, 8), {"crop_pct": 0}, "crop_pct"), ((3, 6, 8), {"interpolation": "x"}, "box")],
)
def test_bad_geometry_is_explained(shape, options, message):
    with pytest.raises(DataError, match=message):
        prepare_image(Image.fromarray(PIXELS), shape, **options)
