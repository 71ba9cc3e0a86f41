"""The sound and DNA readers alone. No command isolates them, so this file calls into `fsconv.fields`."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import pysam
import soundfile
import soxr
import torch
import torch.nn.functional as F
from memory import added_bytes
from report import Row, megabytes, number, speed_up
from synthetic import write_fasta, write_noise, write_variants
from timing import time_in_turns

from cpu_tables import Run
from fsconv.fields.dna.genome import Genome
from fsconv.fields.dna.source import check_sites, read_records
from fsconv.fields.sound.sound import Decoder, Sound
from fsconv.fields.sound.spectrogram import BIRDSONG, BLOCK, NEIGHBOURS, WINGBEAT, Spectrogram

SOUNDS = {  # spectrogram, the file's ending, seconds
    "birdsong, 30 s of WAV": (BIRDSONG, "wav", 30),
    "birdsong, 300 s of WAV": (BIRDSONG, "wav", 300),
    "birdsong, 300 s of FLAC": (BIRDSONG, "flac", 300),
    "birdsong, 300 s of OGG": (BIRDSONG, "ogg", 300),
    "birdsong, 300 s of MP3": (BIRDSONG, "mp3", 300),
    "wingbeat, 300 s of WAV": (WINGBEAT, "wav", 300),
}


def in_blocks(path: Path, spectrogram: Spectrogram) -> None:
    decoder = Decoder(Sound.open(path))
    for first_frame in range(0, spectrogram.frames(decoder.sound), BLOCK):
        spectrogram.block(decoder, first_frame // BLOCK)


def whole_file(path: Path, spectrogram: Spectrogram) -> torch.Tensor:
    """The usual way: decode it all, resample, transform, and subtract a median."""
    samples, rate = soundfile.read(path, dtype="float32")
    samples = torch.from_numpy(soxr.resample(samples, rate, spectrogram.rate))
    taper = torch.hann_window(spectrogram.size)
    stft = torch.stft(samples, spectrogram.size, spectrogram.hop, window=taper, return_complex=True)
    level = stft[: spectrogram.bins].abs().log10()
    if spectrogram.noise == "time":
        return (level - level.median(1, keepdim=True).values).relu()
    padded = F.pad(level.T, (NEIGHBOURS // 2, NEIGHBOURS // 2), "reflect")
    return (level.T - padded.unfold(1, NEIGHBOURS, 1).median(2).values).relu()


def spectrograms(run: Run) -> Iterator[Row]:
    for name, (spectrogram, ending, length) in run.cases(SOUNDS):
        length = run.size(length, smoke=2)
        path = write_noise(run.folder / f"noise.{ending}", length)
        calls = {
            "ours": partial(in_blocks, path, spectrogram),
            "decoding": partial(soundfile.read, path, dtype="float32"),
            "whole file": partial(whole_file, path, spectrogram),
        }
        seconds = time_in_turns(calls, run.seconds)
        yield {
            "Spectrogram": name,
            "Rate": number(length / seconds["ours"]),
            "MB": megabytes(added_bytes(calls["ours"])),
            "x whole file": speed_up(seconds["whole file"] / seconds["ours"]),
            "Rate of decoding alone": number(length / seconds["decoding"]),
        }


def exhaust(records: Iterable[object]) -> None:
    deque(records, maxlen=0)


def read_fasta(path: Path, length: int) -> None:
    exhaust(read_records(path, None, length))


def split_fasta(path: Path) -> None:
    with pysam.FastxFile(str(path), persist=False) as file:
        exhaust((entry.name, entry.sequence) for entry in file)


def read_variants(path: Path, genome: Genome) -> None:
    check_sites(path, genome)
    exhaust(read_records(path, genome, 2001))


def dna(run: Run) -> Iterator[Row]:
    for count, length in run.size([(5000, 251), (50_000, 251), (5000, 2001)], smoke=[(10, 251)]):
        path = write_fasta(run.folder / f"{count}-{length}", 2 * count, length) / "one.fasta"
        calls = {"ours": partial(read_fasta, path, length), "htslib": partial(split_fasta, path)}
        seconds = time_in_turns(calls, run.seconds)
        yield {
            "File": f"FASTA, {count:,} sequences of {length:,} bases",
            "Records a second": number(count / seconds["ours"]),
            "x bare htslib": speed_up(seconds["htslib"] / seconds["ours"]),
        }
    for count in run.size((1000, 10_000), smoke=(10,)):
        path, genome = write_variants(run.folder / f"vcf-{count}", count, run.size(6_000_000, smoke=60_000))
        seconds = time_in_turns({"ours": partial(read_variants, path, Genome(genome))}, run.seconds)
        yield {"File": f"VCF, {count:,} variants", "Records a second": number(count / seconds["ours"])}
