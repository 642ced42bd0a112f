"""Tell whether a program failed because it took Gymnasium for an old gym."""

import collections
import traceback
from types import ModuleType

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
