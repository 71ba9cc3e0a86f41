import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin

from fsconv.data.dataset import Dataset
from fsconv.data.errors import InputError
from fsconv.data.groups import regroup
from fsconv.fields.images.labelled import labelled_images, read_labelled_images
from fsconv.fields.images.pictures import crop, read_image

GREY = np.kron([[0, 80, 160], [240, 200, 40]], np.ones((16, 16))).astype(np.uint8)
COLOUR = np.stack([GREY, 255 - GREY, GREY // 2], axis=-1)


def reread(tmp_path, image, name, side=32, **options):
    image.save(tmp_path / name, **options)
    return read_image(tmp_path / name, side).transpose(1, 2, 0).astype(int)


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("RGB", "a.png"),
        ("RGBA", "a.png"),
        ("P", "a.png"),
        ("RGB", "a.JPG"),
        ("CMYK", "a.jpg"),
        ("RGB", "a.bmp"),
    ],
)
def test_colour_modes(tmp_path, mode, name):
    image = Image.fromarray(COLOUR).convert(mode, palette=Image.Palette.ADAPTIVE)
    result = reread(tmp_path, image, name, quality=100, subsampling=0)
    assert abs(result - COLOUR).max() <= (2 if "jpg" in name.lower() else 0)


@pytest.mark.parametrize("levels", [GREY, GREY.astype(np.uint16) * 257, np.dstack([GREY, GREY * 0 + 255])])
def test_grey_in_8_and_16_bits(tmp_path, levels):
    assert (reread(tmp_path, Image.fromarray(levels), "a.png") == GREY[..., None]).all()


def test_transparent_pixels_are_white(tmp_path):
    expected = np.where(GREY == 80, 255, GREY)[..., None]
    alpha = np.where(GREY == 80, 0, 255).astype(np.uint8)
    for image, options in [
        (Image.fromarray(np.dstack([GREY, GREY, GREY, alpha])), {}),
        (Image.fromarray(GREY).convert("P"), {"transparency": 80}),
        (Image.fromarray(GREY.astype(np.uint16) * 257), {"transparency": 80 * 257}),
    ]:
        assert (reread(tmp_path, image, "a.png", **options) == expected).all()


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, GREY[:, ::-1]), (3, np.rot90(GREY, 2)), (6, np.rot90(GREY)), (8, np.rot90(GREY, 3))],
)
def test_exif_orientation(tmp_path, name, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert (
        abs(reread(tmp_path, Image.fromarray(stored), name, exif=exif, quality=100)[..., 0] - GREY).max() <= 1
    )


@settings(max_examples=30)
@given(st.integers(1, 700), st.integers(1, 700))
def test_any_size(tmp_path, width, height):
    result = reread(tmp_path, Image.new("L", (width, height), 90), "a.jpg", side=20)
    expected = np.minimum(np.array([height, width]) * 20 / min(width, height), 80)
    assert min(result.shape[:2]) == 20
    assert abs(result.shape[:2] - expected).max() <= 2
    assert (result == 90).all()


@pytest.mark.parametrize("name", ["cut.jpg", "cut.png"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.95])
def test_a_truncated_image_is_named(tmp_path, name, kept):
    path = tmp_path / name
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=f"{name}: .*damaged"):
        read_image(path, 32)


def test_an_oversized_image_is_refused_from_its_header(tmp_path):
    path = tmp_path / "huge.png"
    Image.fromarray(GREY).save(path)
    png = bytearray(path.read_bytes())
    png[16:24] = struct.pack(">II", 20_000, 20_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    path.write_bytes(png)
    with pytest.raises(InputError, match=r"huge\.png: the image is too large"):
        read_image(path, 32)


def test_crops():
    image, rng = np.arange(24).reshape(1, 4, 6), np.random.default_rng(0)
    assert crop(image, 2).tolist() == [[[8, 9], [14, 15]]]
    assert {crop(image, 3, rng)[0, 0, 0] for _ in range(200)} == {0, 1, 2, 3, 6, 7, 8, 9}


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def labels(*paths):
    return [(item.path.name, item.label) for item in labelled_images(paths, Dataset())]


def test_class_folders(tmp_path):
    touch(tmp_path, "cat/a.JPG", "cat/young/b.png", "cat/._a.JPG", "dog/c.jpeg", "dog/Thumbs.db", "README.md")
    expected = [("a.JPG", "cat"), ("b.png", "cat"), ("c.jpeg", "dog")]
    assert labels(tmp_path) == labels(tmp_path / "cat", tmp_path / "dog") == expected


def test_a_table(tmp_path):
    touch(tmp_path, "photos/a.jpg", "photos/b.jpg")
    table = tmp_path / "labels.csv"
    table.write_text("My pets\nFileName;Class\nphotos/a.jpg;cat\n\nphotos\\b.jpg;dog\n")
    assert labels(table) == labels(tmp_path) == [("a.jpg", "cat"), ("b.jpg", "dog")]
    table.write_text("path,label\nphotos/c.jpg,cat\n")
    with pytest.raises(InputError, match=r"line 2: there is no file .*c\.jpg"):
        labels(table)


def test_a_folders_own_table_comes_before_its_subfolders_unless_it_lists_no_images(tmp_path):
    touch(tmp_path, "north/a.jpg", "south/b.jpg")
    (tmp_path / "labels.csv").write_text("label,meaning\nnorth,cold\n")
    assert labels(tmp_path) == [("a.jpg", "north"), ("b.jpg", "south")]
    (tmp_path / "labels.csv").write_text("path,label\nnorth/a.jpg,cat\nsouth/b.jpg,dog\n")
    (tmp_path / "north/labels.csv").write_text("path,label\na.jpg,cat\n")
    (tmp_path / "south/labels.csv").write_text("path,label\nb.jpg,dog\n")
    expected = [("a.jpg", "cat"), ("b.jpg", "dog")]
    assert labels(tmp_path) == labels(tmp_path / "north", tmp_path / "south") == expected
    (tmp_path / "north/a.jpg").unlink()
    with pytest.raises(InputError, match="line 2: there is no file"):
        labels(tmp_path)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["notes.txt"], "no images"),
        (["cat/a.jpg", "dog/b.jpg", "c.jpg"], r"c\.jpg: this file has no label"),
        (["training_set/cat/a.jpg", "Test/cat/b.jpg"], "splits, not classes"),
    ],
)
def test_unclear_layouts_are_refused(tmp_path, names, message):
    touch(tmp_path, *names)
    with pytest.raises(InputError, match=message):
        labels(tmp_path)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_malformed_tag_does_not_hide_the_orientation(tmp_path, orientation):
    def exif(*tags):
        entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
        return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(tags)) + entries + bytes(4)

    turn, resolution_as_text = (0x112, 3, 1, bytes([orientation])), (0x11A, 2, 3, b"72")
    Image.fromarray(COLOUR).save(tmp_path / "clean.png", exif=exif(turn))
    with Image.open(tmp_path / "clean.png") as clean:
        expected = np.asarray(ImageOps.exif_transpose(clean))
    odd = reread(tmp_path, Image.fromarray(COLOUR), "odd.png", exif=exif(turn, resolution_as_text))
    assert np.array_equal(odd, expected)


def test_unused_metadata_does_not_matter(tmp_path):
    text = PngImagePlugin.PngInfo()
    text.add_text("comment", "x" * 2_000_000, zip=True)
    for options in ({"pnginfo": text}, {"exif": b"Exif\0\0damaged!"}):
        assert np.array_equal(reread(tmp_path, Image.fromarray(COLOUR), "a.png", **options), COLOUR)


def read_16_bit_png(tmp_path, pixel, transparent=()):
    """The colour that is read from a PNG of one pixel. Pillow cannot write 16 bits in colour."""

    def chunk(name, content):
        return (
            struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))
        )

    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[len(pixel)]
    chunks = [chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, colour_type, 0, 0, 0))]
    if transparent:
        chunks.append(chunk(b"tRNS", np.array(transparent, ">u2").tobytes()))
    chunks += [chunk(b"IDAT", zlib.compress(b"\0" + np.array(pixel, ">u2").tobytes())), chunk(b"IEND", b"")]
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    return read_image(tmp_path / "a.png", 2)[:, 0, 0].tolist()


@pytest.mark.parametrize(
    ("pixel", "transparent", "expected"),
    [
        ([0x8000], (), [128] * 3),
        ([0x8000, 0xFFFF], (), [128] * 3),
        ([0x8000, 0], (), [255] * 3),
        ([0x8001, 0x4001, 0x0100], (), [128, 64, 1]),
        ([0x8001, 0x4001, 0x0100, 0xFFFF], (), [128, 64, 1]),
        ([0x8001, 0x4001, 0x0100], (0x8001, 0x4001, 0x0100), [255] * 3),
        ([0x8001, 0x4001, 0x0100], (128, 64, 1), [128, 64, 1]),
    ],
)
def test_16_bits_in_every_colour_type(tmp_path, pixel, transparent, expected):
    assert read_16_bit_png(tmp_path, pixel, transparent) == expected


@pytest.mark.parametrize("pixel", [[255], [4095], [255, 0xFFFF], [255, 90, 7], [4095, 4095, 4095, 0xFFFF]])
def test_a_16_bit_image_that_would_turn_black_is_refused(tmp_path, pixel):
    with pytest.raises(InputError, match="12 bits or fewer"):
        read_16_bit_png(tmp_path, pixel)


@pytest.mark.parametrize("name", ["b.HEIC", "b.heif", "b.HIF"])
def test_a_phones_photograph_in_a_class_folder_is_listed(tmp_path, name):
    for label, pixels in {"cat": COLOUR, "dog": GREY}.items():
        (tmp_path / label).mkdir()
        Image.fromarray(pixels).save(tmp_path / label / "a.png")
    (tmp_path / "dog" / name).write_bytes(b"\0\0\0\x18ftypheic")
    read_labelled_images([tmp_path], data := Dataset(), 8)
    (omission,) = data.omissions
    assert omission.path.endswith(name) and "convert it to JPEG" in omission.cause


def test_what_a_folder_holds_and_is_not_used_is_listed(tmp_path):
    touch(tmp_path, "cat/a.jpg", "dog/b.jpg", "dog/c.tif")
    (tmp_path / "labels.csv").write_text("path,label\ncat/a.jpg,x\ndog/b.jpg,y\n")
    data = Dataset()
    labelled_images([tmp_path], data)
    assert data.tables == [tmp_path / "labels.csv"]
    assert [omission.path for omission in data.omissions] == [str(tmp_path / "dog/c.tif")]


def test_our_own_scores_are_labels_only_when_named(tmp_path):
    touch(tmp_path, "cat/a.jpg", "dog/b.jpg")
    (tmp_path / "labels.csv").write_text("file,label,score_cat,score_dog\ncat/a.jpg,dog,0.4,0.6\n")
    assert labels(tmp_path) == [("a.jpg", "cat"), ("b.jpg", "dog")]
    assert labels(tmp_path / "labels.csv") == [("a.jpg", "dog")]


def groups_of_pictures(folder):
    """The pictures' names in each group."""
    data, groups = Dataset(), {}
    read_labelled_images([folder], data, 32)
    regroup(data.segments, None)
    for segment in data.segments:
        groups.setdefault(segment.group, set()).add(segment.path.stem)
    return list(groups.values())


def test_copies_in_other_formats_and_sizes_are_one_group(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(20):
        picture = Image.fromarray(rng.integers(256, size=(4, 5, 3), dtype=np.uint8)).resize((100, 80))
        folder = tmp_path / "ab"[number % 2]
        folder.mkdir(exist_ok=True)
        picture.save(folder / f"{number}.png")
        picture.save(folder / f"{number}.jpg", quality=50)
        picture.resize((50, 40)).save(folder / f"{number}.webp")
    assert [len(names) for names in groups_of_pictures(tmp_path)] == [1] * 20


def test_a_class_that_looks_alike_is_not_taken_for_copies(tmp_path):
    rng = np.random.default_rng(0)
    for name, scene in (("a", GREY), ("b", GREY[::-1])):
        (tmp_path / name).mkdir()
        for number in range(12):
            picture = Image.fromarray((scene + rng.normal(0, 12, scene.shape)).clip(0, 255).astype(np.uint8))
            picture.save(tmp_path / name / f"{name}{number}.png")
            picture.save(tmp_path / name / f"{name}{number}.jpg", quality=90)
    assert [len(names) for names in groups_of_pictures(tmp_path)] == [1] * 24
