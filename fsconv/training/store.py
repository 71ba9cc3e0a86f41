"""The container of models, checkpoints and finished folds: safetensors, with a versioned JSON record."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import BaseModel, PositiveInt, ValidationError
from safetensors import SafetensorError, safe_open

from fsconv import __version__
from fsconv.atomic import atomic
from fsconv.data.errors import InputError
from fsconv.data.scores import Output

if TYPE_CHECKING:  # `predict --help` reads a record, and should not wait for torch
    import torch

VERSIONS = {"model": 3, "checkpoint": 2, "fold": 2}
Tensors = dict[str, "torch.Tensor"]


class _ModelRecord(BaseModel, strict=True):
    """The form of a model's record. Formats 1 and 2 have no checksum that would show damage to it."""

    preset: str
    settings: dict
    state: dict
    classes: list[str]
    output: Output
    shapes: list
    members: PositiveInt
    training: dict


def _plain(value: Any) -> Any:
    if isinstance(value, (np.generic, np.ndarray)):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} is not JSON-ready")


def fingerprint(*values: Any) -> str:
    """A short name for JSON-ready values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=_plain).encode()).hexdigest()[:20]


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(2**16):
            digest.update(block)
    return digest.hexdigest()


def _checksum(record: Mapping[str, Any], tensors: Tensors) -> str:
    """SHA-256 of the record's JSON, and then of each tensor's bytes in the order of their names."""
    import torch

    digest = hashlib.sha256(json.dumps(record, default=_plain).encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def save(path: str | Path, kind: str, record: Mapping[str, Any], tensors: Mapping[str, Any]) -> None:
    """Write tensors or arrays, and their record, atomically."""
    import torch
    from safetensors.torch import save_file

    record = {"format": kind, "version": VERSIONS[kind], "written_by": __version__, **record}
    flat = {
        name: torch.from_numpy(t.copy()) if isinstance(t, np.ndarray) else t.detach().cpu().contiguous()
        for name, t in tensors.items()
    }
    metadata = {"fsconv": json.dumps({**record, "checksum": _checksum(record, flat)}, default=_plain)}
    with atomic(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode
        try:
            save_file(flat, scratch, metadata)
        except SafetensorError as error:
            raise InputError(f"cannot be written: {error}", path) from None
        scratch.chmod(mode)  # safetensors may leave it readable by its owner alone


def load(path: str | Path, kind: str, tensors: bool = True) -> tuple[dict[str, Any], Tensors]:
    """(record, tensors on the CPU). Nothing in the file is executed. The checksum needs the tensors."""
    if not Path(path).is_file():
        raise InputError("no such file", path)
    try:
        with safe_open(path, "pt" if tensors else "numpy") as file:
            record = json.loads(file.metadata()["fsconv"])
            found, version = record["format"], int(record["version"])
            content = {name: file.get_tensor(name) for name in file.keys() if tensors}  # noqa: SIM118
    except (SafetensorError, OSError, KeyError, TypeError, ValueError, OverflowError):
        raise InputError(f"this is not an fsconv {kind} file, or it is damaged", path) from None
    if found != kind:
        raise InputError(f"this is an fsconv {found} file, not a {kind} file", path)
    if version > VERSIONS[kind]:
        raise InputError(f"a later fsconv wrote this {kind} file (format {version}); please upgrade", path)
    if kind == "model":
        _check_model_record(record, path)
        if version == 1 and record["preset"] == "birdsong":
            record["settings"]["head"] = "dense"  # the only one that it had
    if tensors and not _is_intact(record, content):
        way_out = "copy it again, or train again" if kind == "model" else "delete it"
        raise InputError(f"the {kind} file is damaged: its content is not as written; {way_out}", path)
    return record, content


def _check_model_record(record: dict[str, Any], path: str | Path) -> None:
    try:
        classes = _ModelRecord.model_validate(record).classes
    except ValidationError as error:
        raise malformed(error.errors()[0]["loc"][0], path) from None
    if len(set(classes)) != len(classes) or (record["output"] == "logit" and len(classes) != 2):
        raise malformed("classes", path)


def malformed(entry: str | int, path: str | Path) -> InputError:
    """The error for one entry of a model file's record."""
    return InputError(f"the model file is damaged: its entry {entry!r} is malformed", path)


def _is_intact(record: Mapping[str, Any], tensors: Tensors) -> bool:
    rest = {key: value for key, value in record.items() if key != "checksum"}
    if record["format"] != "model" or int(record["version"]) >= 3:
        return record.get("checksum") == _checksum(rest, tensors)
    # With no checksum, the sign of an interrupted copy is a layer whose weights are all zero.
    return all(tensor.any() for name, tensor in tensors.items() if name.endswith("weight"))


def prefixed(prefix: str, tensors: Mapping[str, Any]) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Tensors) -> Tensors:
    """The inverse of `prefixed`."""
    return {name[len(prefix) + 1 :]: t for name, t in tensors.items() if name.startswith(prefix + ".")}
