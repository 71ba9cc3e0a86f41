"""Model files in `released/` were written by released versions, from synthetic data."""

import csv
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from fsconv import training

RELEASED = Path(__file__).with_name("released")
# The input, predict's options, and the label and scores that the released version gave for each row.
THEN = {
    "birdsong": ("birdsong.wav", {"format": "files"}, [("trill", [0.33566, 0.472434, 0.631059, 0.268393])]),
    "gene": ("gene.fa", {}, [("rich_in_A", [0.433704]), ("rich_in_A", [0.432353])]),
    "image": ("image.png", {}, [("red", [0.47164, 0.52836])]),
}


def write_inputs(folder):
    """Synthetic inputs that depend on no random generator."""
    time = np.arange(32000) / 32000
    chirp = np.sin(2 * np.pi * (2000 * time + 1500 * time**2)) * (time % 0.4 < 0.2)
    hiss = np.sin(np.arange(32000.0) ** 2 % 977)
    soundfile.write(folder / "birdsong.wav", 0.1 * chirp + 0.005 * hiss, 32000)
    bases = "".join("ACGT"[n * n // 7 % 4] for n in range(200))
    (folder / "gene.fa").write_text(f">first\n{bases[:64]}\n>second\n{bases[100:]}\n")
    pixels = np.arange(12 * 12 * 3).reshape(12, 12, 3) ** 2 % 251
    Image.fromarray(pixels.astype(np.uint8)).save(folder / "image.png")


@pytest.mark.parametrize("preset", THEN)
def test_a_model_of_format_2_scores_as_it_did_when_it_was_written(tmp_path, preset):
    name, options, expected = THEN[preset]
    write_inputs(tmp_path)
    out = tmp_path / "scores.csv"
    training.predict(RELEASED / f"{preset}-2.safetensors", tmp_path / name, out, quiet=True, **options)
    with open(out) as file:
        for row, (label, scores) in zip(csv.DictReader(file), expected, strict=True):
            assert row["label"] == label
            found = [float(cell) for column, cell in row.items() if column.startswith("score_")]
            assert found == pytest.approx(scores, abs=1e-4)
