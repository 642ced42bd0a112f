"""Compile the C++ at first use, and keep the result, or the record of a build that failed.

An operator is tied to the Paddle and the Python that it was built against. Building here, and not
when the package is installed, fits whichever wheel is there, however the package came.

The cache may be full, read-only, damaged, or deleted at any moment. None of that may end a run.
"""

import contextlib
import hashlib
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import paddle
from filelock import FileLock

from parl_algos._base.files import atomic_path
from parl_algos._base.machine import default_threads

MODULE = "parl_algos_kernels"
SOURCES = Path(__file__).parent / "csrc"
_PADDLE = Path(paddle.__file__).parent
_PADDLE_SERIES = "3.3."
_MOST_JOBS = 4
LANGUAGE_FLAGS = ("-std=c++17", "-pthread", "-fno-math-errno", "-ffp-contract=fast")
# The inner loops are compiled once for each of these, and the CPU's best is chosen at run time.
_X86_INSTRUCTION_SETS = (["-mavx2", "-mfma"], ["-mavx512f", "-mfma", "-mprefer-vector-width=512"])

_NEEDED_MEGABYTES = 32
_DIGEST_SIZE = hashlib.sha256().digest_size


class BuildError(Exception):
    """The kernels cannot be had here. The message says why, and what would help."""


def cache_folder() -> Path:
    """Return where builds are kept."""
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(root).absolute() / "parl-algos" / "kernels"


def library_path() -> Path:
    """Return the place of the build for this source, Paddle, Python and ``CXXFLAGS``."""
    platform_tag = sysconfig.get_config_var("EXT_SUFFIX")
    paddle_build = paddle.__version__, paddle.version.commit, paddle.is_compiled_with_cuda()
    key = repr((platform_tag, platform.libc_ver(), paddle_build, _user_flags()))
    digest = hashlib.sha256(key.encode())
    for source in [Path(__file__), *sorted(SOURCES.rglob("*.cc")), *sorted(SOURCES.rglob("*.h"))]:
        digest.update(source.read_bytes())
    return cache_folder() / f"{digest.hexdigest()[:20]}.so"


def check_platform() -> None:
    """Raise :class:`BuildError` if no compiler would help."""
    if sys.platform not in ("linux", "win32"):
        raise BuildError("the kernels need Linux or Windows")
    if not paddle.__version__.startswith(_PADDLE_SERIES):
        raise BuildError(
            f"the kernels need Paddle {_PADDLE_SERIES}x, not {paddle.__version__}. "
            f'Run: pip install "paddlepaddle=={_PADDLE_SERIES}*"'
        )


def find_compiler() -> list[str]:
    """Return the command of ``CXX``, or else of the system's compiler."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    if chosen and not shutil.which(chosen[0]):
        raise BuildError(f"CXX names {chosen[0]}, which is not there. Set it to a C++ compiler")
    found = chosen or [name for name in ("g++", "c++", "clang++") if shutil.which(name)][:1]
    if not found:
        raise BuildError("there is no C++ compiler. Install one, as with: apt install g++")
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        raise BuildError("Python.h is missing. Install it, as with: apt install python3-dev")
    return found


def compiler_flags() -> list[str]:
    """Return the flags that every source needs."""
    headers = _PADDLE / "include", _PADDLE / "include/third_party", sysconfig.get_path("include")
    flags = [*LANGUAGE_FLAGS, "-fPIC", "-fvisibility=hidden"]
    return [*flags, *(f"-isystem{folder}" for folder in headers)]


def compilations() -> list[tuple[Path, list[str]]]:
    """Return each source to compile, with its own flags."""
    # Sources with Paddle's headers take longest, so they start first.
    sources = sorted(SOURCES.glob("*.cc"), key=lambda path: path.stem not in ("module", "autograd"))
    jobs = [(source, ["-O2"]) for source in sources]
    instruction_sets = _X86_INSTRUCTION_SETS if platform.machine() == "x86_64" else ()
    for flags in ((), *instruction_sets):
        jobs.append((SOURCES / "simd" / "routines.cc", ["-O3", *flags]))
    return jobs


def compile_and_link(compiler: Sequence[str], folder: Path) -> Path:
    """Build the library in ``folder``, and return its path.

    Raises:
        subprocess.CalledProcessError: The compiler failed.
    """
    objects, commands = [], []
    for index, (source, flags) in enumerate(compilations()):
        objects.append(str(folder / f"{index}.o"))
        options = [*compiler_flags(), *flags, *_user_flags()]
        commands.append([*compiler, *options, "-c", str(source), "-o", objects[-1]])
    with ThreadPoolExecutor(min(default_threads(), _MOST_JOBS)) as pool:
        list(pool.map(_run, commands))

    # Paddle is always loaded first, so the library needs no path to it, and survives a moved venv.
    paddle_libraries = [f"-L{_PADDLE / 'base'}", "-l:libpaddle.so"]
    library = folder / "library.so"
    link = ["-shared", "-pthread", *_user_flags(), *objects, *paddle_libraries]
    _run([*compiler, *link, "-o", str(library)])
    return library


def _run(command: list[str]) -> None:
    subprocess.run(
        command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )


def _user_flags() -> list[str]:
    return shlex.split(os.environ.get("CXXFLAGS", ""))


def whole_library() -> Path:
    """Return the path of an undamaged build, which is made first if there is none.

    Raises:
        BuildError: The compiler fails, or has failed before, or the cache cannot be written.
    """
    library = library_path()
    if _is_whole(library):
        return library
    compiler = find_compiler()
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
            content = compile_and_link(compiler, Path(folder)).read_bytes()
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
