"""Finds the labels in a user's folders: a table, Raven or Audacity files, or one folder per class."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from fsconv.data.audio.annotations import has_times, read_labels, reader_for
from fsconv.data.audio.sound import SUFFIXES
from fsconv.data.audio.survey import Call, Survey
from fsconv.data.errors import InputError
from fsconv.data.files import find_files, suffix
from fsconv.data.labels import LABEL_FILES, refuse_splits

TABLES = (".txt", ".tsv", ".csv")
MAX_ERRORS = 10  # bad files named at once


def read_survey(
    paths: Sequence[Path],
    *,
    label_column: str | None = None,
    annotated: bool = False,
    background: Sequence[Path] = (),
) -> Survey:
    """The labelled recordings in `paths`: folders, tables and sound files.

    A recording is `complete`, and its unmarked time is background, if it lies in `background`, if its table
    is empty, or if it has marks and `annotated` is set. A recording that no table mentions is left out.
    """
    quiet = find_files(background, SUFFIXES)
    if background and not quiet:
        raise InputError("the background folder holds no sound files", background[0])
    excluded = {path.resolve() for path in quiet}
    files = find_files(paths, SUFFIXES + TABLES)
    sounds = [path for path in files if suffix(path) in SUFFIXES]
    # A table that is given by itself may mean any file under its folder.
    survey = Survey(lambda: sounds or find_files({path.parent for path in paths if path.is_file()}, SUFFIXES))
    errors: list[InputError] = []

    tables = _tables(paths, [path for path in files if suffix(path) not in SUFFIXES], survey)
    for table in tables:
        try:
            (reader_for(table) or read_labels)(table, survey, label_column)
        except InputError as error:
            errors.append(error)
    folders = [] if tables else _class_folders(paths, excluded)
    for path, label in [*folders, *((path, None) for path in quiet)]:
        try:
            recording = survey.recording(path)
            if label is not None:
                survey.mark(recording, Call(label, 0.0, recording.sound.seconds, timed=False))
            elif recording.calls:
                raise InputError("this is in the background folder, yet calls are marked in it", path)
        except InputError as error:
            errors.append(error)
    if errors:
        raise errors[0] if len(errors) == 1 else InputError(listing(errors, MAX_ERRORS, "\n"))

    for recording in survey.recordings.values():
        recording.complete = annotated or not recording.calls
    if not any(recording.calls for recording in survey.recordings.values()):
        raise InputError("no calls are marked in any table", paths[0])
    if unused := [path for path in sounds if path.resolve() not in survey.recordings]:
        survey.notes.append(f"Left out, as no table mentions them: {listing(unused)}.")
    return survey


def listing(names: Sequence[object], most: int = 3, between: str = ", ") -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return between.join(map(str, names[:most])) + more


def _tables(paths: Sequence[Path], texts: Sequence[Path], survey: Survey) -> list[Path]:
    """The text files that hold labels. Folders also hold notes, and recorders' logs."""
    roots = set(paths)
    given = [t for t in texts if t in roots or (t.parent in roots and t.name.lower() in LABEL_FILES)]
    if given and any(reader_for(table) is None for table in given):
        return given  # a label table says it all
    found = [table for table in texts if reader_for(table)]
    others = sorted(set(texts) - set(found))
    for path in others:
        has_text = suffix(path) == ".txt" and path.stat().st_size
        if has_text and (found or has_times(path)) and survey.beside(path):
            raise InputError(
                "named like a recording, but neither a Raven table nor Audacity labels, "
                "whose every line has a start, an end and a label between tabs",
                path,
            )
    if others:
        survey.notes.append(f"Not read, as neither Raven tables nor Audacity labels: {listing(others)}.")
    return found


def _class_folders(paths: Sequence[Path], excluded: set[Path]) -> list[tuple[Path, str]]:
    """Each sound file with its label: the first folder below the one given, or that one if it has none."""
    labelled = []
    for root in paths:
        for path in find_files([root], SUFFIXES):
            if path.resolve() in excluded:
                continue
            folders = path.relative_to(root).parts[:-1]
            if not folders and (len(paths) == 1 or path == root):
                raise InputError(
                    "no label: give a labels.csv, Raven or Audacity tables, or a folder per class",
                    path,
                )
            labelled.append((path, folders[0] if folders else root.resolve().name))
    if not labelled:
        raise InputError(f"no sound files here ({' '.join(SUFFIXES)})", paths[0])
    refuse_splits((label for _, label in labelled), paths[0])
    return labelled
