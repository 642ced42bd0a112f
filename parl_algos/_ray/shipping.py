"""Gather the user's own code and files, for actors on other machines."""

import glob
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from parl_algos.errors import InputError, InputTypeError

_PACKAGE = Path(__file__).resolve().parents[1]


def named_files(patterns: Sequence[str]) -> list[Path]:
    """Return the files that names, folders and patterns under the working folder stand for."""
    if not isinstance(patterns, list | tuple):
        raise InputTypeError(f"distributed_files must be a list of paths, got {patterns!r}")
    files = []
    for pattern in patterns:
        found = [Path(os.path.relpath(name)) for name in glob.glob(str(pattern), recursive=True)]
        if not found or any(".." in path.parts for path in found):
            raise InputError(
                f"each of distributed_files must name files under the working folder, "
                f"{os.getcwd()}, got {pattern!r}"
            )
        files += [file for path in found for file in (path, *path.rglob("*")) if file.is_file()]
    return files


def gather(files: Sequence[Path], target: Path) -> bool:
    """Copy ``files`` and the user's modules into ``target``; say whether there were any."""
    sources = {**dict(_own_code()), **{file: file for file in files}}
    for name, source in sources.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target / name)
    return bool(sources)


def _own_code() -> Iterator[tuple[Path, Path]]:
    """Yield the modules, and imported packages, in the working folder and beside the script."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    for root in [Path.cwd(), *([Path(script).resolve().parent] if script else [])]:
        if root == _PACKAGE or root.is_relative_to(Path(sys.prefix).resolve() / "lib"):
            continue
        packages = filter(_is_imported_package, root.glob("*"))
        inside = [file for package in packages for file in package.rglob("*.py")]
        for file in filter(Path.is_file, [*root.glob("*.py"), *inside]):
            yield file.relative_to(root), file


def _is_imported_package(folder: Path) -> bool:
    homes = getattr(sys.modules.get(folder.name), "__path__", ())
    return folder != _PACKAGE and any(Path(home).resolve() == folder for home in homes)
