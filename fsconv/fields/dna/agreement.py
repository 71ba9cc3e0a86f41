"""Telling a few odd records from the wrong genome."""

import itertools
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from fsconv.data.errors import InputError
from fsconv.fields.dna.genome import Genome
from fsconv.fields.dna.record import Record

# In another assembly, half of all substitutions match neither as REF nor as ALT.
MAX_WRONG = 0.1
MAX_OUTSIDE = 0.01  # only the few records near a contig's end can show this
ENOUGH_FOR_CONTIG = 10  # wrong records, to judge one contig by itself


def check_agreement(sites: Iterable[Record], path: Path, genome: Genome) -> None:
    """Refuse a file that belongs to another genome, as a whole or on one contig."""
    statuses: Counter[str] = Counter()
    placed: Counter[str] = Counter()  # this and the next two go by contig
    wrong: Counter[str] = Counter()
    first_wrong: dict[str, Record] = {}
    first_unknown = None
    for _, alleles in itertools.groupby(sites, lambda site: (site.line, site.chrom, site.pos, site.ref)):
        site = next(alleles)
        statuses[site.status] += 1
        if site.status == "unknown_contig":
            first_unknown = first_unknown or site
            continue
        placed[site.chrom] += 1
        if site.fault:
            wrong[site.chrom] += 1
            first_wrong.setdefault(site.chrom, site)

    def refusal(example: Record, count: int, total: int, where: str) -> InputError:
        cause = f"{example.fault}, and {count:,} of {total:,} records{where} disagree with {genome.path}"
        likely = "The likely cause is the wrong assembly, such as GRCh37 for GRCh38"
        return InputError(f"{cause}. {likely}", path, example.line)

    if first_unknown and statuses["unknown_contig"] > placed.total():
        known = ", ".join(itertools.islice(genome.lengths, 5))
        cause = f"most records lie on contigs that {genome.path} lacks, such as {first_unknown.chrom!r}"
        raise InputError(f"{cause}; its first contigs are {known}", path, first_unknown.line)
    many_outside = statuses["outside_contig"] > max(MAX_OUTSIDE * placed.total(), 1)
    if first_wrong and (many_outside or wrong.total() > MAX_WRONG * placed.total()):
        raise refusal(next(iter(first_wrong.values())), wrong.total(), placed.total(), "")
    for chrom, count in wrong.items():
        if count >= ENOUGH_FOR_CONTIG and count > MAX_WRONG * placed[chrom]:
            raise refusal(first_wrong[chrom], count, placed[chrom], f" on {chrom}")
