"""The shapes that real photographs and DNA give."""

import numpy as np
import pysam
import pytest
from PIL import Image

from fsconv import categorical_correlation, correlation, design_shapes, shapes


def dna_shapes(folder, blocks):
    codes = np.full(256, -1)
    codes[list(b"ACGT")] = range(4)
    records = (record for path in sorted(folder.glob("*.fasta")) for record in pysam.FastxFile(str(path)))
    corr = categorical_correlation((codes[list(record.sequence.upper().encode())] for record in records), 208)
    return [[k for (k,) in shape] for shape in design_shapes(corr, blocks, pool=4, dfmax=9).shapes]


@pytest.mark.parametrize("strips", [False, True], ids=["whole", "strips"])
def test_photographs_give_3x3_in_all_eight_layers(data_dir, strips):
    paths = sorted((data_dir / "cats-dogs").glob("*/*.jpg"))[::5]
    samples = (np.asarray(Image.open(path).convert("L")) for path in paths)
    if strips:
        samples = (photo[:, i : i + 46] for photo in samples for i in range(0, photo.shape[1] - 45, 46))
    assert design_shapes(correlation(samples, 32), (2, 2, 2, 2), dfmax=9).shapes == [shapes.box(3)] * 8


def test_enhancers_give_every_other_base_and_then_contiguous_taps(data_dir):
    first, second, third = dna_shapes(data_dir / "dna-vista-enhancers", (1, 1, 1))
    assert first == [-6, -4, -2, -1, 0, 1, 2, 4, 6]
    assert second == third == list(range(-4, 5))


def test_promoters_show_codons(data_dir):
    assert dna_shapes(data_dir / "dna-arabidopsis-promoters", (1,)) == [[-6, -3, -2, -1, 0, 1, 2, 3, 6]]
