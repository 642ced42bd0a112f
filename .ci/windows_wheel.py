"""Build a wheel for Windows, with the prebuilt kernels in it, on Linux.

python .ci/windows_wheel.py FOLDER

It needs MinGW's compiler: apt install g++-mingw-w64-x86-64-posix
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from parl_algos.ops.kernels import build, prebuilt

ROOT = Path(__file__).resolve().parents[1]
COMPILER = "x86_64-w64-mingw32-g++-posix"
# MinGW's runtime and thread library are linked in, so the wheel must carry their terms.
MINGW_LICENSE = Path("/usr/share/doc/mingw-w64-common/copyright")
WITHOUT_PADDLE = ("prebuilt", "tape", "updates", "threads", "simd", "routines")
# GCC does not align the stack for wide vectors on Windows, so none of its moves may count on that.
UNALIGNED_MOVES = "-Wa,-muse-unaligned-vector-move"


def cross_compile(library: Path, scratch: Path) -> None:
    """Build a library that needs no other but those of Windows."""
    objects = []
    for index, (source, flags) in enumerate(build.compilations()):
        if source.stem in WITHOUT_PADDLE:
            objects.append(scratch / f"{index}.o")
            options = [*build.LANGUAGE_FLAGS, *flags, UNALIGNED_MOVES, "-w"]
            subprocess.run([COMPILER, *options, "-c", source, "-o", objects[-1]], check=True)
    subprocess.run([COMPILER, "-shared", "-static", "-s", *objects, "-o", library], check=True)


def build_wheel(folder: Path) -> None:
    """Work on a copy, so that the clone never holds a library that is older than its source."""
    with tempfile.TemporaryDirectory() as name:
        copy = Path(name)
        shutil.copytree(ROOT / "parl_algos", copy / "parl_algos")
        for file in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / file, copy)
        shutil.copy(MINGW_LICENSE, copy / "LICENSE.mingw-w64")
        cross_compile(copy / prebuilt.LIBRARY.relative_to(ROOT), copy)
        pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder]
        platform = "--config-settings=--build-option=--plat-name=win_amd64"
        subprocess.run([*pip, platform, copy], check=True)


if __name__ == "__main__":
    build_wheel(Path(sys.argv[1]))
