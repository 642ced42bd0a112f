"""Run clang-tidy on the kernels, with the flags that they are built with."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from parl_algos._base.machine import default_threads
from parl_algos.ops.kernels.build import compilations, compiler_flags

CLANG_TIDY = Path(sys.executable).with_name("clang-tidy")


def is_clean(source: Path, flags: list[str]) -> bool:
    """Lint one compilation, and print any findings."""
    command = [CLANG_TIDY, "--quiet", source, "--", *compiler_flags(), *flags, "-Wall", "-Wextra"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        print(done.stdout, done.stderr)
    return not done.returncode


if __name__ == "__main__":
    with ThreadPoolExecutor(default_threads()) as pool:
        results = [pool.submit(is_clean, source, flags) for source, flags in compilations()]
    sys.exit(0 if all(result.result() for result in results) else 1)
