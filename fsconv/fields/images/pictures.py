"""Photographs: decoding, scaling and cropping, and finding copies."""

import itertools
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from scipy.spatial import KDTree

from fsconv.data.errors import InputError

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP")
_READ = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp")
# These are pictures too, so they are named and not passed over.
_UNREAD = (".tif", ".tiff", ".heic", ".heif", ".hif", ".avif", ".jxl", ".jp2", ".ppm", ".pgm")
_RAW = (".dng", ".cr2", ".cr3", ".nef", ".arw")
SUFFIXES = _READ + _UNREAD + _RAW
# Of a longer image only the middle is kept: scaling up a thin strip would have no bound.
MAX_ASPECT = 4
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, struct.error)

THUMBNAIL = 16  # pixels a side, at which copies are compared
MAX_DISTANCE = 0.15  # between two thumbnails of mean 0 and length 1: a correlation of 0.989
MAX_DIFFERENCE = 24  # grey levels, in any pixel of the thumbnails and in each colour's mean
_NEIGHBOURS = 16


def read_image(path: Path, side: int) -> np.ndarray:
    """The upright RGB image, uint8 (3, H, W), with its shorter side scaled to `side`."""
    try:
        with _lenient_pillow(), Image.open(path, formats=_FORMATS) as file:
            file.draft(None, (2 * side, 2 * side))  # a large JPEG decodes at a fraction of its size
            is_16_bit = file.format == "PNG" and any(";16" in str(tile[3]) for tile in file.tile)
            file.load()
            image = _as_rgb(_from_16_bits(file, path) if is_16_bit else file)
            _turn_upright(image, file)
            image = _scaled(image, side)
    except InputError:
        raise
    except Image.DecompressionBombError:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise InputError(f"the image is too large: the limit is {limit:,} pixels", path) from None
    except UnidentifiedImageError:
        if path.suffix.lower() in _UNREAD + _RAW:
            raise InputError("this format cannot be read; convert it to JPEG or PNG", path) from None
        raise InputError(
            "this is no JPEG, PNG, BMP, GIF or WebP image, or its start is damaged", path
        ) from None
    except _DAMAGE as error:
        cause = getattr(error, "strerror", None) or f"the image is truncated or damaged ({error})"
        raise InputError(cause, path) from None
    return np.ascontiguousarray(np.asarray(image).transpose(2, 0, 1))


@contextmanager
def _lenient_pillow() -> Iterator[None]:
    """Let through what cameras and editors write: very many pixels, odd EXIF tags and long XMP records."""
    limit = PngImagePlugin.MAX_TEXT_CHUNK
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # the limit on all chunks together
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        PngImagePlugin.MAX_TEXT_CHUNK = limit


def _turn_upright(image: Image.Image, file: Image.Image) -> None:
    """Only the orientation is passed on: Pillow would write all tags back, and fail on a malformed one."""
    image.info = {}
    with suppress(*_DAMAGE):  # viewers show such an image as it is stored
        image.getexif()[Tag.Orientation] = file.getexif().get(Tag.Orientation, 1)
    ImageOps.exif_transpose(image, in_place=True)


def _from_16_bits(image: Image.Image, path: Path) -> Image.Image:
    """The upper 8 bits. Pillow would clip grey at 255, and leaves the transparent colour at 16 bits."""
    levels = np.asarray(image)
    is_grey = levels.ndim == 2
    pixels = (levels >> 8).astype(np.uint8) if is_grey else levels.copy()
    if np.atleast_3d(pixels)[..., :3].max() < 16:  # as cameras of 8 to 12 bits save them
        raise InputError(
            "this 16-bit image uses 12 bits or fewer, and would be nearly black; rescale it", path
        )
    if (clear := image.info.get("transparency")) is not None:
        pixels[levels == clear if is_grey else (levels == np.right_shift(clear, 8)).all(-1)] = 255
    return Image.fromarray(pixels)


def _as_rgb(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image.convert("RGB")
    # What lies under transparent pixels is arbitrary, so show them on white as viewers do.
    image, page = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page


def _scaled(image: Image.Image, side: int) -> Image.Image:
    shorter = min(image.size)
    width, height = (min(length, MAX_ASPECT * shorter) for length in image.size)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    size = round(width * side / shorter), round(height * side / shorter)
    return image.resize(size, Image.Resampling.BICUBIC, (left, top, left + width, top + height), 3.0)


def crop(image: np.ndarray, size: int, rng: np.random.Generator | None = None) -> np.ndarray:
    """A square of an image (C, H, W): at random with `rng`, else the middle one."""
    top, left = (
        (side - size) // 2 if rng is None else rng.integers(side - size + 1) for side in image.shape[1:]
    )
    return image[:, top : top + size, left : left + size]


def near_copies(images: Sequence[np.ndarray]) -> Iterator[tuple[int, int, float]]:
    """(index, index, distance) of images (3, H, W) that show one picture.

    They may differ in format, quality and size, and one may be mirrored or turned by right angles.
    """
    thumbnails = np.array([_thumbnail(image) for image in images], np.float32).reshape(-1, *[THUMBNAIL] * 2)
    colours = np.array([image.mean((1, 2)) for image in images])
    patterns = thumbnails - thumbnails.mean((1, 2), keepdims=True)
    lengths = np.linalg.norm(patterns, axis=(1, 2))
    patterned = np.flatnonzero(lengths)  # blank images are no copies of each other
    if len(patterned) < 2:
        return
    patterns[patterned] /= lengths[patterned, None, None]
    # A tree is quick only in few dimensions. Pooling to 4x4 in this way never lengthens a distance.
    side = THUMBNAIL // 4
    coarse = patterns[patterned].reshape(-1, 4, side, 4, side).sum((2, 4)) / side
    tree = KDTree(coarse.reshape(-1, 16))
    for turn in itertools.product((False, True), range(4)):
        queries = _turned(coarse, *turn).reshape(-1, 16)
        distances, nearest = tree.query(queries, _NEIGHBOURS, eps=1, distance_upper_bound=MAX_DISTANCE)
        turned_patterns, turned_thumbnails = _turned(patterns, *turn), _turned(thumbnails, *turn)
        for row, column in zip(*np.nonzero(np.isfinite(distances)), strict=True):
            one, other = patterned[row], patterned[nearest[row, column]]
            distance = float(np.linalg.norm(turned_patterns[one] - patterns[other]))
            if (
                one != other
                and distance <= MAX_DISTANCE
                and np.abs(turned_thumbnails[one] - thumbnails[other]).max() <= MAX_DIFFERENCE
                and np.abs(colours[one] - colours[other]).max() <= MAX_DIFFERENCE
            ):
                yield one, other, distance


def _turned(squares: np.ndarray, mirrored: bool, right_angles: int) -> np.ndarray:
    """A view of (N, side, side)."""
    return np.rot90(squares[:, :, ::-1] if mirrored else squares, right_angles, axes=(1, 2))


def _thumbnail(image: np.ndarray) -> np.ndarray:
    grey = Image.fromarray(image.transpose(1, 2, 0)).convert("L")
    return np.asarray(grey.resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BILINEAR))
