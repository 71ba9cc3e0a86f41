"""What a command may replace: only a file that fsconv wrote, and that has not been changed since.

Every command writes through `Outputs`. It keeps a hidden receipt beside the files, with the digest of each,
so a table that was corrected by hand is the user's from then on. Where there is no receipt, a file is
replaced only if `recognise` knows its form, since version 0.2 wrote no receipts.
"""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fsconv.data.errors import InputError
from fsconv.data.files import write_json
from fsconv.data.receipts import OMISSIONS_ENDING, read_receipt, receipt_of
from fsconv.training.recognition import is_omissions
from fsconv.training.store import file_digest

RECEIPT_VERSION = 1


@dataclass(frozen=True)
class Outputs:
    """The files that one command writes into one folder."""

    folder: Path
    names: Sequence[str]  # each is written, or else removed: an earlier run's would mislead
    recognise: Callable[[Path], bool]
    receipt: Path
    inputs: Sequence[Path] = ()
    flag: str = "--out"  # the option that names the place

    def check(self) -> None:
        """Refuse to go on if a file would be lost, or could not be written. Call it before the work."""
        self._check(self.names)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield an empty folder to write into. Its files take their places only if the block succeeds."""
        self.check()  # again, since the work may have taken days
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".fsconv-", dir=self.folder) as scratch:
            yield Path(scratch)
            files = [path for path in Path(scratch).rglob("*") if path.is_file()]
            self._publish({path.relative_to(scratch).as_posix(): path for path in files})

    def _check(self, names: Sequence[str]) -> None:
        receipt = read_receipt(self.receipt)
        for name in names:
            path = self.folder / name
            nearest_folder(path.parent, self.flag)
            if not path.exists():
                continue
            if not path.is_file():
                raise InputError(f"this must be a file, and is not one; choose another {self.flag}", path)
            if any(given.is_file() and path.samefile(given) for given in self.inputs):
                raise InputError(
                    f"this is also an input, and would be lost; choose another {self.flag}", path
                )
            if path.stat().st_size == 0:  # as mktemp leaves it
                continue
            way_out = f"and would be lost; move it, or choose another {self.flag}"
            if name in receipt and file_digest(path) not in receipt[name]:
                raise InputError(f"this has changed since fsconv wrote it, {way_out}", path)
            if name not in receipt and (receipt or not self.recognise(path)):
                raise InputError(f"this is no earlier output of this command, {way_out}", path)

    def _publish(self, files: dict[str, Path]) -> None:
        self._check([name for name in files if name not in self.names])
        earlier = read_receipt(self.receipt)
        digests = {name: [file_digest(path)] for name, path in files.items()}
        # A run that is killed among the renames leaves old and new files, so both count until the end.
        present = [name for name in {*self.names, *files} if (self.folder / name).exists()]
        both = {name: [file_digest(self.folder / name), *digests.get(name, [])] for name in present}
        self._write_receipt(earlier | digests | both)
        for name, path in files.items():
            target = self.folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.exists():
                shutil.copymode(target, path)
            os.replace(path, target)
        for name in set(self.names) - set(files):
            (self.folder / name).unlink(missing_ok=True)
            earlier.pop(name, None)
        self._write_receipt(earlier | digests)

    def _write_receipt(self, files: dict[str, list[str]]) -> None:
        write_json(self.receipt, {"version": RECEIPT_VERSION, "files": files})


def one_file(out: Path, is_ours: Callable[[Path], bool], inputs: Sequence[Path]) -> Outputs:
    """The outputs of a command that writes the file `out`, and beside it a table of what was left out."""

    def recognise(path: Path) -> bool:
        return is_ours(path) if path == out else is_omissions(path)

    return Outputs(out.parent, [out.name, out.name + OMISSIONS_ENDING], recognise, receipt_of(out), inputs)


def nearest_folder(folder: Path, flag: str = "--out") -> Path:
    """The folder itself, or the nearest that exists above it. Refuses one that cannot be written to."""
    folder = folder.resolve()
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"this is not a folder that can be written to; choose another {flag}", nearest)
    return nearest


def followed(out: str | Path) -> Path:
    """The file that --out names: a link is written through."""
    return Path(out).resolve() if os.path.islink(out) else Path(out)
