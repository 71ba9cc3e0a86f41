"""Photographs: decoding, scaling and cropping, and their labels from class folders or a table."""

from __future__ import annotations

import struct
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fsconv.data.errors import InputError
from fsconv.data.files import find_files, suffix
from fsconv.data.labels import LABEL_FILES, refuse_splits
from fsconv.data.table import Row, read_table

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP")
_UNREAD = (".tif", ".tiff", ".heic", ".heif", ".avif")  # pictures too, so they are named and not passed over
_TABLES = (".csv", ".tsv")
# Of a longer image only the middle is kept: scaling up a thin strip would have no bound.
MAX_ASPECT = 4
_COLUMNS = {
    "path": ["file", "filename", "file name", "filepath", "file path", "image", "image path"],
    "label": ["class", "category", "species"],
}


def read_image(path: Path, side: int) -> np.ndarray:
    """The upright RGB image, uint8 (3, H, W), with its shorter side scaled to `side`."""
    try:
        with warnings.catch_warnings():
            # Pillow warns from half of the size at which it refuses, and cameras reach that.
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(path, formats=_FORMATS) as file:
                file.draft(None, (2 * side, 2 * side))  # a large JPEG decodes at a fraction of its size
                file.load()
                ImageOps.exif_transpose(file, in_place=True)
                image = _scaled(_as_rgb(file), side)
    except Image.DecompressionBombError:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise InputError(f"the image is too large: the limit is {limit:,} pixels", path) from None
    except UnidentifiedImageError:
        raise InputError(
            "this is no JPEG, PNG, BMP, GIF or WebP image, or its start is damaged", path
        ) from None
    except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:
        cause = getattr(error, "strerror", None) or f"the image is truncated or damaged ({error})"
        raise InputError(cause, path) from None
    return np.ascontiguousarray(np.asarray(image).transpose(2, 0, 1))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's own conversion clips at 255
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[levels == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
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


class Labelled(NamedTuple):
    path: Path
    label: str
    columns: Mapping[str, str]


def labelled_images(paths: Sequence[Path]) -> Iterator[Labelled]:
    """Images from tables, from folders of class folders, and from class folders named one by one."""
    for path in paths:
        if path.is_dir():
            yield from _from_folder(path, is_class=len(paths) > 1)
        elif suffix(path) in SUFFIXES:
            raise InputError("a single image has no label; give a folder of class folders, or a table", path)
        else:
            yield from _from_table(path)


def _image_path(row: Row) -> Path:
    return row.path.parent / row["path"].replace("\\", "/")


def _from_table(table: Path) -> Iterator[Labelled]:
    spellings: dict[str, str] = {}
    for row in read_table(table, _COLUMNS):
        path = _image_path(row)
        if not path.is_file():
            raise row.error(f"there is no file {path}; paths count from the table's folder")
        yield Labelled(path, spellings.setdefault(row["label"].casefold(), row["label"]), row.cells)


def _from_folder(folder: Path, is_class: bool) -> Iterator[Labelled]:
    files = find_files([folder], SUFFIXES + _UNREAD)
    if not files:
        raise InputError(f"no images in this folder (looked for {', '.join(SUFFIXES)})", folder)
    loose = [file for file in files if file.parent == folder]
    labels = {file: file.relative_to(folder).parts[0] for file in files if file.parent != folder}
    classes = set(labels.values())
    tables = [path for path in find_files([folder], _TABLES) if path.parent == folder]
    if own := [table for table in tables if table.name.lower() in LABEL_FILES and _lists_images(table)]:
        yield from _from_table(own[0])
    elif loose and is_class:
        yield from (Labelled(file, folder.resolve().name, {}) for file in files)
    elif len(tables) == 1 and len(classes) < 2:
        yield from _from_table(tables[0])
    elif loose:
        raise InputError("this image is in no class folder; move it into one, or give a table", loose[0])
    else:
        refuse_splits(classes, folder)
        yield from (Labelled(file, label, {}) for file, label in labels.items())


def _lists_images(table: Path) -> bool:
    """Beside class folders, a labels.csv may be only a key to their names."""
    try:
        return any(_image_path(row).is_file() for row in read_table(table, _COLUMNS))
    except InputError:
        return False
