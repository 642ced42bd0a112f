"""Keep the built kernels, and the record of a build that failed.

The cache may be full, read-only, damaged, or deleted at any moment. None of that may end a run.
"""

import contextlib
import hashlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from parl_algos._base.atomic import atomic_path
from parl_algos._kernels import build
from parl_algos._kernels.build import BuildError

_NEEDED_MEGABYTES = 32
_DIGEST_SIZE = hashlib.sha256().digest_size


def whole_library() -> Path:
    """Return the path of an undamaged build, which is made first if there is none.

    Raises:
        BuildError: The compiler fails, or has failed before, or the cache cannot be written.
    """
    library = build.library_path()
    if _is_whole(library):
        return library
    compiler = build.find_compiler()
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if not _is_whole(library):  # Another process may have built it meanwhile.
                _build_once(library, compiler)
    except (OSError, NotImplementedError) as error:  # The second: a file system without locks.
        raise BuildError(
            f"the kernels could not be built in {library.parent} ({error}). "
            "Set XDG_CACHE_HOME to a folder that you may write to"
        ) from error
    return library


def _is_whole(library: Path) -> bool:
    """Check the digest at the file's end. Loading a cut library would kill the process."""
    try:
        content = library.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_DIGEST_SIZE]).digest() == content[-_DIGEST_SIZE:]


def _build_once(library: Path, compiler: Sequence[str]) -> None:
    log = _failure_log(library, compiler)
    failure = f"{compiler[0]} could not build the kernels. See {log}, and delete it to try again"
    if log.exists():
        raise BuildError(failure)
    # Not in the cache, which may be deleted in mid-build.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        _check_room(library.parent)
        _check_room(Path(folder))
        with contextlib.suppress(OSError):
            message = f"Compiling the CPU kernels, once, into {library.parent} (about a minute) ..."
            print(message, file=sys.stderr, flush=True)
        try:
            content = build.compile_and_link(compiler, Path(folder)).read_bytes()
            with atomic_path(library) as scratch:
                scratch.write_bytes(content + hashlib.sha256(content).digest())
        except subprocess.CalledProcessError as error:
            if -error.returncode in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL):
                raise BuildError("the kernels' build was interrupted") from error
            _record(log, f"{shlex.join(error.cmd)}\n{error.stdout}")
            raise BuildError(failure) from error
        except OSError as error:
            _record(log, str(error))
            raise BuildError(failure) from error


def _failure_log(library: Path, compiler: Sequence[str]) -> Path:
    """Return where this compiler's failure is recorded. Another, or an upgraded one, may try."""
    programs = [Path(found).resolve() for word in compiler if (found := shutil.which(word))]
    versions = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in programs]
    digest = hashlib.sha256(repr((compiler, versions)).encode())
    return library.with_name(f"{library.stem}-{digest.hexdigest()[:8]}.log")


def _check_room(folder: Path) -> None:
    """Refuse at once what would fail after a minute's work, and leave no record of it."""
    if shutil.disk_usage(folder).free < _NEEDED_MEGABYTES * 2**20:
        raise BuildError(
            f"building the kernels needs {_NEEDED_MEGABYTES} MB in {folder}, which is full. Free "
            "some, or point XDG_CACHE_HOME and TMPDIR elsewhere"
        )
    if not os.access(folder, os.W_OK):
        raise PermissionError("it is read-only")


def _record(log: Path, text: str) -> None:
    with contextlib.suppress(OSError):  # On a full disk, even an empty file serves as the record.
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text(text, encoding="utf-8")
