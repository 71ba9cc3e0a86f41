"""Telling a few odd records from the wrong genome."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from fsconv.data.dna.genome import Genome
from fsconv.data.errors import InputError

MAX_MISMATCH = 0.01


@dataclass
class Agreement:
    """How the records of one file fit the genome."""

    path: Path
    genome: Genome
    counts: Counter[str] = field(default_factory=Counter)
    first: dict[str, tuple[int | None, str]] = field(default_factory=dict)  # a line and a detail, by status

    def add(self, status: str, line: int | None, detail: str) -> None:
        self.counts[status] += 1
        self.first.setdefault(status, (line, detail))

    def verdict(self, what: str) -> list[str]:
        """Notes on the records that don't fit. An InputError if it looks like another genome."""
        placed = self.counts.total() - self.counts["unknown_contig"]
        wrong = self.counts["ref_mismatch"] + self.counts["outside_contig"]
        if self.counts["unknown_contig"] > placed:
            line, contig = self.first["unknown_contig"]
            known = ", ".join(itertools.islice(self.genome.lengths, 5))
            cause = f"most records lie on contigs that {self.genome.path} lacks, such as {contig!r}"
            raise InputError(f"{cause}; its first contigs are {known}", self.path, line)
        notes = []
        if wrong:
            line, detail = self.first.get("ref_mismatch") or self.first["outside_contig"]
            cause = f"{wrong:,} of {placed:,} {what} ({wrong / placed:.1%}) disagree with {self.genome.path}"
            if wrong > MAX_MISMATCH * placed:
                likely = "The likely cause is the wrong assembly, such as GRCh37 for GRCh38"
                raise InputError(f"{detail}, and {cause}. {likely}", self.path, line)
            notes.append(str(InputError(f"{detail}; {cause} and are not used", self.path, line)))
        if missing := self.counts["unknown_contig"]:
            line, contig = self.first["unknown_contig"]
            cause = f"the genome has no contig {contig!r}; {missing:,} such records are not used"
            notes.append(str(InputError(cause, self.path, line)))
        return notes
