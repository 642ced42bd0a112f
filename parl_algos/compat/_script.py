"""Run a program that was written for PARL."""

import atexit
import importlib.util
import os
import runpy
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from parl_algos._base.spelling import option
from parl_algos._base.tuning import tune_process
from parl_algos.compat._aliases import GYM_FOLDER, PARL_FOLDER, is_parl_alias
from parl_algos.compat._gym_hint import HINT, old_gym_would_help
from parl_algos.compat._old_numpy import accept_old_numpy
from parl_algos.errors import InputError, InputTypeError, MissingPackageError


def run_script(
    path: str | os.PathLike[str], args: Sequence[str] = (), *, legacy_gym: bool = False
) -> None:
    """Run a PARL program, unedited, as ``python path args...`` would, in this process.

    In it ``import parl`` gives this package, whether or not PARL is installed, and ``import gym``
    gives Gymnasium. Those imports, and the allowances for old code that "Coming from PARL" lists,
    stay in force afterwards, so give the program a process of its own. Whatever it raises,
    ``SystemExit`` included, passes through.

    Args:
        path: The program's main file.
        args: Its command line.
        legacy_gym: Leave ``import gym`` to the real gym.

    Raises:
        InputError: There is no such file, or this process has already imported the real ``parl``
            or, without ``legacy_gym``, the real ``gym``.
        MissingPackageError: ``legacy_gym`` is set and gym is not installed, or the program imports
            a PARL name that this package lacks.
    """
    script = Path(path)
    if not script.is_file():
        raise InputError(f"there is no script at {path}; give the path of a Python file")
    if isinstance(args, str):
        raise InputTypeError(f"args must be a list of strings, got {args!r}")
    _check_imports(legacy_gym)
    tune_process()  # The program may import Paddle before it imports parl.
    warnings.filterwarnings("ignore", "No ccache found")  # Paddle's advice to its own builders.
    accept_old_numpy()
    folders = [PARL_FOLDER] if legacy_gym else [PARL_FOLDER, GYM_FOLDER]
    sys.path[:0] = [*folders, str(script.resolve().parent)]
    argv, sys.argv = sys.argv, [os.path.abspath(path), *map(str, args)]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception as error:
        if not legacy_gym and old_gym_would_help(error):
            atexit.register(print, HINT, file=sys.stderr)  # Below the traceback, where it is read.
        raise
    finally:
        sys.argv = argv


def _check_imports(legacy_gym: bool) -> None:
    gym_is_alias = GYM_FOLDER in sys.path
    taken = {
        "parl": "parl" in sys.modules and not is_parl_alias(),
        "gym": gym_is_alias if legacy_gym else "gym" in sys.modules and not gym_is_alias,
    }
    for name in filter(taken.__getitem__, taken):
        raise InputError(
            f"this process already has another {name!r} than the script needs; run it in a new "
            "one: parl-algos run SCRIPT"
        )
    if legacy_gym and importlib.util.find_spec("gym") is None:
        raise MissingPackageError(
            f"{option('legacy_gym', True)} needs the package 'gym'. Run: pip install gym==0.25.2"
        )
