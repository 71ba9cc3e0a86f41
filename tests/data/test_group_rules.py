"""Samples that belong together are one group, whichever reader they pass through."""

import numpy as np
import pytest
from PIL import Image
from test_label_rules import bases, write_sample

from fsconv.fields.registry import preset_class
from fsconv.training.options import Run
from fsconv.training.reading import read


def groups(folder, preset):
    """Each segment's group, numbered in order of appearance."""
    segments = read(folder, preset_class(preset)(), Run(), folder).data.segments
    numbers = {}
    return [numbers.setdefault(segment.group, len(numbers)) for segment in segments]


@pytest.mark.parametrize(
    ("preset", "column"),
    [("birdsong", "Group"), ("birdsong", "recording"), ("image", "Group"), ("gene", "Group")],
)
def test_a_column_of_groups(tmp_path, preset, column):
    lines = [f"{'sequence' if preset == 'gene' else 'path'},label,{column}"]
    for n, group in enumerate(["x", "NA", "x", "NA", ""]):
        sample = bases(64, n) if preset == "gene" else f"{n}.{'png' if preset == 'image' else 'wav'}"
        if preset != "gene":
            write_sample(tmp_path / sample, n)
        lines.append(f"{sample},{n % 2},{group}")
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    assert groups(tmp_path, preset) == [0, 1, 0, 2, 3]


def test_mirrored_and_turned_pictures(tmp_path):
    for n, label in enumerate("aabb"):
        pixels = np.random.default_rng(n).integers(256, size=(6, 8, 3), dtype=np.uint8)
        picture = Image.fromarray(pixels).resize((80, 60))
        (tmp_path / label).mkdir(exist_ok=True)
        picture.save(tmp_path / f"{label}/{n}.png")
        for turn in list(Image.Transpose)[2 * n : 2 * n + 2]:
            picture.transpose(turn).save(tmp_path / f"{label}/{n}{turn.name}.jpg")
    assert groups(tmp_path, "image") == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3]


@pytest.mark.parametrize(("prefix", "expected"), [("NM_0", [0, 0, 1]), ("chr", [0, 1, 2])])
def test_shared_sequence_joins_transcripts_and_not_chromosomes(tmp_path, prefix, expected):
    gene = bases(120, 0)
    (tmp_path / "a.fa").write_text(f">{prefix}1:1-80\n{gene[:80]}\n>{prefix}2:1-80\n{gene[40:]}\n")
    (tmp_path / "b.fa").write_text(f">{prefix}3:1-80\n{bases(80, 1)}\n")
    assert groups(tmp_path, "gene") == expected
