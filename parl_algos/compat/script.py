"""Run a program that was written for PARL, and say if it took Gymnasium for an old gym."""

import atexit
import collections
import importlib.util
import os
import runpy
import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from parl_algos._base.machine import tune_process
from parl_algos._base.messages import option
from parl_algos.compat.aliases import GYM_FOLDER, PARL_FOLDER, is_parl_alias
from parl_algos.compat.old_numpy import accept_old_numpy
from parl_algos.errors import InputError, InputTypeError, MissingPackageError

HINT = (
    "parl-algos: this program seems to expect an old gym, and `import gym` gave it Gymnasium. "
    'Install one (pip install "gym==0.25.2"), and use: parl-algos run --legacy-gym SCRIPT'
)
# Python's own words for a call or a result of the other style.
_SYMPTOMS = (
    "too many values to unpack (expected 4",
    "not enough values to unpack (expected 5, got 4)",
    "reset() got an unexpected keyword argument 'seed'",
    "render() got an unexpected keyword argument 'mode'",
)
_latest_resets: collections.deque[object] = collections.deque(maxlen=8)


def note_reset(result: object) -> None:
    """Remember a pair ``(obs, info)`` that the program may take for the observation."""
    _latest_resets.append(result)


def old_gym_would_help(error: BaseException) -> bool:
    """Say whether ``error`` bears the marks of that mistake."""
    if isinstance(error, AttributeError) and isinstance(error.obj, ModuleType):
        return _is_gymnasium(error.obj.__name__)
    if isinstance(error, ImportError):
        return _is_gymnasium(error.name or "")
    if any(symptom in str(error) for symptom in _SYMPTOMS):
        return bool(_latest_resets) or _passed_through_gymnasium(error)
    # A program that knows of the pair unpacks it at once, and holds it in no variable.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    held = {id(value) for frame in frames for value in frame.f_locals.values()}
    return any(id(pair) in held for pair in _latest_resets)


def _passed_through_gymnasium(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(_is_gymnasium(frame.f_globals.get("__name__", "")) for frame, _ in frames)


def _is_gymnasium(module: str) -> bool:
    return module.partition(".")[0] == "gymnasium"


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
