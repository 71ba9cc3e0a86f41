"""Files of noise, for the commands and the readers."""

from pathlib import Path

import numpy as np
import soundfile
from PIL import Image


def random_bases(rng: np.random.Generator, length: int) -> str:
    return np.frombuffer(b"ACGT", np.uint8)[rng.integers(4, size=length)].tobytes().decode()


def write_fasta(folder: Path, count: int, length: int = 2001) -> Path:
    """Two classes, one.fasta and other.fasta, with `count` sequences between them."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for name in ("one", "other"):
        with open(folder / f"{name}.fasta", "w") as file:
            for number in range(count // 2):
                file.write(f">{name}{number}\n{random_bases(rng, length)}\n")
    return folder


def write_variants(folder: Path, count: int, length: int) -> tuple[Path, Path]:
    """A VCF file, and its genome of one chromosome."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    bases = random_bases(rng, length)
    genome = folder / "genome.fa"
    genome.write_text(">chr1\n" + "\n".join(bases[start : start + 60] for start in range(0, length, 60)))
    lines = ["##fileformat=VCFv4.2", "#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO"]
    for place in np.sort(rng.integers(length, size=count)):
        lines.append(f"chr1\t{place + 1}\t.\t{bases[place]}\tGG\t.\t.\t.")
    variants = folder / "variants.vcf"
    variants.write_text("\n".join(lines) + "\n")
    return variants, genome


def write_images(folder: Path, count: int) -> Path:
    """Two classes of smooth JPEG images, a folder each."""
    rng = np.random.default_rng(0)
    for number in range(count):
        path = folder / "ab"[number % 2] / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize((160, 120)).save(path)
    return folder


def write_noise(path: Path, seconds: int, rate: int = 48_000) -> Path:
    """The file's ending gives its format."""
    rng = np.random.default_rng(0)
    with soundfile.SoundFile(path, "w", rate, channels=1) as file:
        for _ in range(seconds):
            file.write(0.01 * rng.standard_normal(rate, np.float32))
    return path
