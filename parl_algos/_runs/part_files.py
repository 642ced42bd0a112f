"""The files in ``checkpoints/memory``: each holds some rows of the memory, and is never changed."""

import itertools
import re
from collections.abc import Callable, Collection
from pathlib import Path

from parl_algos._base.atomic import set_aside
from parl_algos._base.state_files import load_state, read_header, save_state
from parl_algos._base.types import State
from parl_algos.errors import DamagedFileError

_KIND, _VERSION = "memory-part", 1
_NAME = re.compile(r"rows-(?P<step>\d+)-\d+\.safetensors")


class PartFiles:
    """The parts that the run ``run_id`` keeps in ``folder``.

    ``name_stranger`` is called with each part there that the run did not write under that name.
    """

    def __init__(
        self, folder: Path, run_id: str | None, name_stranger: Callable[[Path], None]
    ) -> None:
        self.folder, self._run_id, self._name_stranger = folder, run_id, name_stranger

    def free_names(self, step: int, count: int) -> list[str]:
        """Return names for the parts that the checkpoint of ``step`` adds. No file has them."""
        names = (f"rows-{step:012d}-{index:04d}.safetensors" for index in itertools.count())
        free = (name for name in names if not (self.folder / name).exists())
        return list(itertools.islice(free, count))

    def write(self, name: str, rows: State) -> int:
        """Write a part atomically, and return its checksum."""
        notes = {"run_id": self._run_id, "name": name}
        return save_state(self.folder / name, rows, kind=_KIND, version=_VERSION, notes=notes)

    def read(self, name: str, crc32: int) -> State:
        """Read the part that was written with that name and checksum.

        Raises:
            DamagedFileError: It is missing, damaged or another one. The message names it.
        """
        path = self.folder / name
        label = f"its part {self.folder.name}/{name}"
        if not (_NAME.fullmatch(name) and path.is_file()):
            raise DamagedFileError(f"{label} is missing")
        if self._is_stranger(path):
            raise DamagedFileError(f"{label} is from another run, or was renamed")
        header = read_header(path)
        if header is None or header.crc32 != str(crc32):
            raise DamagedFileError(f"{label} is damaged")
        try:
            return load_state(path, kind=_KIND, version=_VERSION)
        except DamagedFileError as error:
            raise DamagedFileError(f"{label} is damaged") from error

    def stamp(self, name: str) -> tuple[int, int] | None:
        """Return a part's size and time of last change, or None if it is not there."""
        try:
            status = (self.folder / name).stat()
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns

    def remove_all_but(self, needed: Collection[str]) -> None:
        """Remove the run's own parts that are not named, and no other file."""
        for path in self._steps():
            if path.name not in needed and not self._is_stranger(path) and self._is_own(path):
                path.unlink()

    def set_aside_after(self, step: int) -> None:
        """Rename the parts that the checkpoints after ``step`` wrote."""
        for path, written_at in self._steps().items():
            if written_at > step and not self._is_stranger(path):
                set_aside(path, "damaged")

    def _steps(self) -> dict[Path, int]:
        """Return the files that are named as parts, with the step of each."""
        matches = {path: _NAME.fullmatch(path.name) for path in self.folder.glob("rows-*")}
        return {path: int(match["step"]) for path, match in matches.items() if match}

    def _is_own(self, path: Path) -> bool:
        header = read_header(path)
        if header is None or header.kind != _KIND:
            return False
        return header.notes.get("run_id") == self._run_id and header.notes.get("name") == path.name

    def _is_stranger(self, path: Path) -> bool:
        """Say whether someone else put a sound file there."""
        if read_header(path) is None or self._is_own(path):
            return False
        self._name_stranger(path)
        return True
