"""Compile the C++ at first use.

An operator is tied to the Paddle and the Python that it was built against. Building here, and not
when the package is installed, fits whichever wheel is there, however the package came.
"""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import paddle

from parl_algos._base.tuning import default_threads

MODULE = "parl_algos_kernels"
SOURCES = Path(__file__).parent / "csrc"
_PADDLE = Path(paddle.__file__).parent
_PADDLE_SERIES = "3.3."
_MOST_JOBS = 4
# The inner loops are compiled once for each of these, and the CPU's best is chosen at run time.
_X86_INSTRUCTION_SETS = (["-mavx2", "-mfma"], ["-mavx512f", "-mfma", "-mprefer-vector-width=512"])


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
    if sys.platform != "linux":
        raise BuildError("the kernels need Linux")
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
    flags = ["-std=c++17", "-fPIC", "-pthread", "-fno-math-errno", "-ffp-contract=fast"]
    return [*flags, "-fvisibility=hidden", *(f"-isystem{folder}" for folder in headers)]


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
