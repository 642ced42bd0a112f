"""Refuse a bad path for a result before any work is done."""

import os
from pathlib import Path

from parl_algos._base.atomic import StrPath
from parl_algos.errors import InputError, InputTypeError


def check_output(name: str, path: StrPath, suffixes: tuple[str, ...] = ()) -> Path:
    """Return ``path`` if a file can be written there, and it ends in one of any ``suffixes``."""
    if not isinstance(path, str | os.PathLike):
        raise InputTypeError(f"{name} must be a path, got {type(path).__name__}")
    target = Path(path).expanduser()
    if os.path.isdir(target) or os.fspath(path).endswith(("/", os.sep)):
        raise InputError(
            f"{name} must name a file, but {os.fspath(path)!r} is a folder; add a file name"
        )
    if suffixes and target.suffix.lower() not in suffixes:
        raise InputError(f"{name} must end in {' or '.join(suffixes)}, got {target}")
    folder = next(parent for parent in target.absolute().parents if os.path.exists(parent))
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        fault = "may not be written to" if folder.is_dir() else "is a file"
        raise InputError(f"cannot write {target}, since {folder} {fault}; choose another path")
    return target
