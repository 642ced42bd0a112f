"""Run Python in other processes, and in venvs that hold one release of gym each."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).parents[2]
GYM_VERSIONS = ["0.23.1", "0.24.1", "0.25.2", "0.26.2"]


def environment(**changes):
    """This process's variables, with the tests importable. ``None`` removes a variable."""
    merged = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", **changes}
    return {name: value for name, value in merged.items() if value is not None}


def python(*args, cwd, executable=sys.executable, status=0, **variables):
    done = subprocess.run(
        [str(executable), *map(str, args)],
        cwd=cwd,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def gym_python(version):
    """Return the interpreter of a cached venv that has this gym, and sees our own packages."""
    folder = ROOT / ".venv-gym" / version
    folder.parent.mkdir(exist_ok=True)
    executable, stamp = folder / "bin" / "python", folder / "made-from"
    ours = sysconfig.get_path("purelib")
    with FileLock(f"{folder}.lock"):
        if not (stamp.exists() and stamp.read_text() == ours):
            shutil.rmtree(folder, ignore_errors=True)
            venv.create(folder, symlinks=True)
            if importlib.util.find_spec("pip"):
                install = ["-m", "pip", "--python", executable, "install"]
            else:
                install = ["-m", "uv", "pip", "install", "--python", executable]
            python(*install, "--no-deps", f"gym=={version}", "gym-notices", cwd=folder)
            (packages,) = folder.glob("lib/python*/site-packages")
            (packages / "outer.pth").write_text(f"import site; site.addsitedir({ours!r})\n")
            stamp.write_text(ours)
    return executable
