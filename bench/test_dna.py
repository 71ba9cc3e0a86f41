"""Reading and scoring synthetic DNA. Run `pytest bench/test_dna.py -s`."""

from collections import deque

import numpy as np
import pysam
import pytest
from test_commands import command, write_fasta

from fsconv import training
from fsconv.data.dna.genome import Genome
from fsconv.data.dna.source import check_sites, read_records


@pytest.mark.parametrize("count, length", [(5_000, 251), (50_000, 251), (5_000, 2001)])
def test_read_fasta(race, tmp_path, count, length):
    """Against htslib alone, which hands over strings and neither checks nor encodes them."""
    path = write_fasta(tmp_path / "in", 2 * count, length) / "one.fasta"

    def htslib():
        with pysam.FastxFile(str(path), persist=False) as file:
            deque(((entry.name, entry.sequence) for entry in file), 0)

    seconds = race(lambda: deque(read_records(path, None, length), 0), {"htslib": htslib})
    rate, cost = count / seconds["ours"], seconds["ours"] / seconds["htslib"]
    print(f"\n{count} x {length}: {rate:,.0f}/s, {rate * length / 1e6:.0f} Mb/s, {cost:.1f}x htslib's time")


@pytest.mark.parametrize("count", [1_000, 10_000])
def test_read_vcf(benchmark, tmp_path, count):
    """The check of every REF, and then both windows of each variant."""
    rng, path = np.random.default_rng(0), tmp_path / "variants.vcf"
    bases = np.frombuffer(b"ACGT", np.uint8)[rng.integers(4, size=6_000_000)].tobytes().decode()
    lines = (bases[at : at + 60] for at in range(0, len(bases), 60))
    (tmp_path / "genome.fa").write_text(">chr1\n" + "\n".join(lines))
    rows = (
        f"1\t{at + 1}\t.\t{bases[at]}\tGG\t.\t.\t.\n" for at in np.sort(rng.integers(len(bases), size=count))
    )
    path.write_text("##fileformat=VCFv4.2\n#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\n" + "".join(rows))
    genome = Genome(tmp_path / "genome.fa")
    benchmark.pedantic(
        lambda: (check_sites(path, genome), deque(read_records(path, genome, 2001), 0)), rounds=3
    )
    print(f"\n{count} variants: {count / benchmark.stats['median']:,.0f} a second")


@pytest.mark.parametrize(
    "count, length, width",
    [(2_000, 251, 1), (20_000, 251, 1), (10_000, 64, 0.125), (1_000_000, 64, 0.125)],
    ids=["usual", "tenfold", "narrow", "narrow_million"],
)
def test_score(benchmark, tmp_path, count, length, width):
    """`fsconv predict` on one strand. Under a narrow network, the time and memory left are the plumbing's."""
    data, model = write_fasta(tmp_path / "data", 40, length), tmp_path / "model"
    training.train(data, "gene", model, "9", width=width, strand="given", epochs=1, holdout=0, quiet=True)
    inputs = write_fasta(tmp_path / "in", count, length)
    line = ["predict", model, inputs, "--out", tmp_path / "scores.csv", "--quiet"]
    last, peak = benchmark.pedantic(command, line)
    benchmark.extra_info["peak_mb"] = peak
    print(f"\n{count} x {length}: {benchmark.stats['median']:.1f} s, {last.split('; ')[-1]}, {peak:.0f} MB")
