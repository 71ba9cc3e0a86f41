"""Finds the labels in a user's folders: a table, Raven or Audacity files, or one folder per class."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from fsconv.data.errors import InputError
from fsconv.data.files import find_files, suffix
from fsconv.data.labels import LABEL_FILES, NO_CALL, ClassNames, folder_labels, sound_folder_labels
from fsconv.data.omissions import Omission
from fsconv.data.progress import listing
from fsconv.data.selection import NOT_SELECTED, Selection
from fsconv.fields.sound.annotations import has_times, is_prediction, labels_in, read_labels, reader_for
from fsconv.fields.sound.review import is_review, read_review
from fsconv.fields.sound.sound import READABLE, SUFFIXES, UNREADABLE, UNREADABLE_CAUSE
from fsconv.fields.sound.survey import OVERRUN, Recording, Survey

TABLES = (".txt", ".tsv", ".csv")
OURS = "predict wrote it; to learn from it, name it among the inputs"
MAX_ERRORS = 10  # bad files named at once


def read_survey(
    paths: Sequence[Path],
    label_column: str | None = None,
    annotated: bool = False,
    background: Sequence[Path] = (),
    class_names: Selection | None = None,
) -> Survey:
    """The labelled recordings in `paths`: folders, tables and sound files.

    A recording is `complete`, and its unmarked time is background, if it lies in `background`, if it is
    marked as holding no call, or if it has marks and `annotated` is set.
    """
    quiet = find_files(background, READABLE)
    if background and not quiet:
        raise InputError("the background folder holds no sound files that can be read", background[0])
    files = list(dict.fromkeys(find_files(paths, SUFFIXES + TABLES)))
    sounds = [path for path in files if suffix(path) in SUFFIXES]
    texts = [path for path in files if suffix(path) not in SUFFIXES]
    # A table that is given by itself may mean any file under its folder.
    table_folders = {path.parent for path in paths if path.is_file()}
    survey = Survey(lambda: sounds or find_files(table_folders, SUFFIXES), class_names or Selection())

    reviews = list(filter(is_review, texts))
    texts = [path for path in texts if path not in reviews]
    survey.tables = _tables(paths, texts, survey)
    folders = {}
    if not survey.tables and (sounds or not reviews):
        folders = _class_folders([path for path in paths if path not in reviews], quiet, texts, label_column)
    errors: list[InputError] = []
    for table in survey.tables:
        try:
            (reader_for(table) or read_labels)(table, survey, label_column)
        except InputError as error:
            errors.append(error)
    for path, folder in [*folders.items(), *((path, NO_CALL) for path in quiet)]:
        try:
            _mark_by_folder(survey, survey.recording(path), folder)
        except InputError as error:
            errors.append(error)
    if errors:
        raise errors[0] if len(errors) == 1 else InputError(listing(errors, MAX_ERRORS, "; "))

    _note_clip_folders(survey, folders)
    for recording in survey.recordings.values():
        is_quiet = recording.quiet_seconds >= recording.sound.seconds - OVERRUN and not recording.calls
        recording.complete = annotated or is_quiet
        survey.omissions += _unused_marks(recording)
    for review in reviews:  # only now, since --annotated must not make a reviewed file complete
        if review in paths or review.parent in paths:
            read_review(review, survey)
            survey.tables.append(review)
        else:
            survey.omissions.append(Omission(review, OURS))
    if not any(recording.calls for recording in survey.recordings.values()):
        survey.classes.check()
        raise InputError("no calls are marked, or none of the marks has a label", paths[0])
    for path in dict.fromkeys([*sounds, *find_files(background, UNREADABLE)]):
        if path.resolve() not in survey.recordings:
            cause = UNREADABLE_CAUSE if suffix(path) in UNREADABLE else "no table mentions it"
            survey.omissions.append(Omission(path, cause))
    return survey


def _tables(paths: Sequence[Path], texts: Sequence[Path], survey: Survey) -> list[Path]:
    """The text files that hold labels. Folders also hold notes, recorders' logs and our own output."""
    given = set(paths)
    predictions = {path for path in texts if path not in given and is_prediction(path)}
    readers = {path: reader_for(path) for path in texts if path not in predictions}
    label_files = [path for path in readers if path.name.lower() in LABEL_FILES]
    chosen = [path for path in readers if path in given or (path in label_files and path.parent in given)]
    if any(readers[path] is None for path in chosen):
        unread = "the labels were taken from another table"
    else:
        chosen = [path for path in readers if readers[path] or path in label_files]
        unread = "it is not named labels.csv, and is neither a Raven table nor Audacity labels"
        _refuse_garbled([path for path in readers if not readers[path]], bool(chosen), survey)
    for path in sorted(set(texts) - set(chosen)):
        survey.omissions.append(Omission(path, OURS if path in predictions else unread))
    return chosen


def _refuse_garbled(texts: Sequence[Path], beside_tables: bool, survey: Survey) -> None:
    for path in texts:
        has_text = suffix(path) == ".txt" and path.stat().st_size
        if has_text and (beside_tables or has_times(path)) and survey.locator.beside(path):
            raise InputError(
                "named like a recording, but neither a Raven table nor Audacity labels, "
                "whose every line has a start, an end and a label between tabs",
                path,
            )


def _class_folders(
    paths: Sequence[Path], quiet: Sequence[Path], texts: Sequence[Path], label_column: str | None
) -> dict[Path, str]:
    """Each sound file with the name of its class's folder."""
    excluded = {path.resolve() for path in quiet}
    found = {root: [p for p in find_files([root], READABLE) if p.resolve() not in excluded] for root in paths}
    folders = folder_labels(found)
    if not folders:
        raise InputError(f"no sound files here that can be read ({' '.join(READABLE)})", paths[0])
    names = ClassNames()
    classes = {names.of(folder) for folder in folders.values()} | {None}
    for path in texts:
        if not is_prediction(path) and not classes.issuperset(map(names.of, labels_in(path, label_column))):
            cause = "this table's labels differ from the folders' names"
            raise InputError(f"{cause}; give the table as the input, or move it away", path)
    return folders


def _mark_by_folder(survey: Survey, recording: Recording, folder: str) -> None:
    labels = sound_folder_labels(folder)
    if recording.calls and not labels:
        raise InputError("this is in a background folder, yet calls are marked in it", recording.sound.path)
    for label in labels or [NO_CALL]:
        survey.mark_file(recording, label)


def _note_clip_folders(survey: Survey, folders: Mapping[Path, str]) -> None:
    """Where a class's files lie in several folders, those within the class's own each hold one source."""
    folder_count = Counter(label for _, label in {(path.parent, label) for path, label in folders.items()})
    for path, label in folders.items():
        if folder_count[label] > 1 and path.absolute().parent.name != label:
            survey.recording(path).clip_folder = path.parent


def _unused_marks(recording: Recording) -> list[Omission]:
    path = recording.sound.path
    unselected = {(call.start, call.end) for call in recording.unselected}
    causes = Counter(
        "marked after the point where the file breaks off" if call.label else "marked, but with no label"
        for call in recording.unusable
        if (call.start, call.end) not in unselected
    )
    if recording.unselected and not recording.complete:
        causes[NOT_SELECTED] = len(recording.unselected)
    omissions = [Omission(path, cause, records=count) for cause, count in causes.items()]
    if not (recording.calls or recording.complete or omissions):
        omissions.append(
            Omission(path, f"only a part is marked {NO_CALL}, so it is not known to be background")
        )
    return omissions
