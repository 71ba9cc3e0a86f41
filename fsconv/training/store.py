"""The container of models, checkpoints and finished folds: safetensors, with a versioned JSON record."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import SafetensorError, safe_open

from fsconv import __version__
from fsconv.data.errors import InputError
from fsconv.data.files import atomic

if TYPE_CHECKING:  # `predict --help` reads a record, and should not wait for torch
    import torch

VERSIONS = {"model": 2, "checkpoint": 1, "fold": 1}
Tensors = dict[str, "torch.Tensor"]


def _plain(value: Any) -> Any:
    if isinstance(value, (np.generic, np.ndarray)):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} is not JSON-ready")


def fingerprint(*values: Any) -> str:
    """A short name for JSON-ready values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=_plain).encode()).hexdigest()[:20]


def save(path: str | Path, kind: str, record: Mapping[str, Any], tensors: Mapping[str, Any]) -> None:
    """Write tensors or arrays, and their record, atomically."""
    import torch
    from safetensors.torch import save_file

    head = {"format": kind, "version": VERSIONS[kind], "written_by": __version__}
    metadata = {"fsconv": json.dumps({**head, **record}, default=_plain)}
    flat = {
        name: torch.from_numpy(t.copy()) if isinstance(t, np.ndarray) else t.detach().cpu().contiguous()
        for name, t in tensors.items()
    }
    with atomic(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode
        try:
            save_file(flat, scratch, metadata)
        except SafetensorError as error:
            raise InputError(f"cannot be written: {error}", path) from None
        scratch.chmod(mode)  # safetensors may leave it readable by its owner alone


def load(path: str | Path, kind: str, tensors: bool = True) -> tuple[dict[str, Any], Tensors]:
    """(record, tensors on the CPU). Nothing in the file is executed."""
    if not Path(path).is_file():
        raise InputError("no such file", path)
    try:
        with safe_open(path, "pt" if tensors else "numpy") as file:
            record = json.loads(file.metadata()["fsconv"])
            found, version = record["format"], int(record["version"])
            content = {name: file.get_tensor(name) for name in file.keys() if tensors}  # noqa: SIM118
    except (SafetensorError, OSError, KeyError, TypeError, ValueError):
        raise InputError(f"this is not an fsconv {kind} file, or it is damaged", path) from None
    if found != kind:
        raise InputError(f"this is an fsconv {found} file, not a {kind} file", path)
    if version > VERSIONS[kind]:
        raise InputError(f"a later fsconv wrote this {kind} file (format {version}); please upgrade", path)
    if kind == "model" and version == 1 and record.get("preset") == "birdsong":
        record["settings"] = {**record.get("settings", {}), "head": "dense"}  # the only one that it had
    return record, content


def prefixed(prefix: str, tensors: Mapping[str, Any]) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Tensors) -> Tensors:
    """The inverse of `prefixed`."""
    return {name[len(prefix) + 1 :]: t for name, t in tensors.items() if name.startswith(prefix + ".")}
