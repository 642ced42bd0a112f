"""Ids that Gymnasium once had, and the id to use in the place of each."""

import traceback

import gymnasium
from gymnasium.envs.registration import EnvSpec, parse_env_id

from parl_algos.errors import InputError


def is_placeholder(spec: EnvSpec) -> bool:
    """Gymnasium keeps some old ids only to raise an error, from a function of its own."""
    return getattr(spec.entry_point, "__module__", None) == "gymnasium.envs"


def check_not_retired(env_id: str) -> None:
    """Refuse an id that is absent or a placeholder, if a later version of it exists."""
    spec = gymnasium.registry.get(env_id)
    if (spec is None or is_placeholder(spec)) and (error := _retirement(env_id)):
        raise error


def explain_retired(error: Exception) -> InputError | None:
    """Return the same refusal for an ``error`` that ``gymnasium.make`` raised for such an id."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # An old version says so in an ImportError of its own making, which names no module.
    is_refusal = type(error) is ImportError and error.name is None and error.__cause__ is None
    if not is_refusal or not frames[-1].f_globals.get("__name__", "").startswith("gymnasium.envs"):
        return None
    values = [value for frame in frames for value in frame.f_locals.values()]
    specs = [value for value in values if isinstance(value, EnvSpec)]
    return _retirement(specs[-1].id) if specs else None


def _retirement(env_id: str) -> InputError | None:
    try:
        namespace, name, version = parse_env_id(env_id)
    except gymnasium.error.Error:
        return None
    later = [
        spec
        for spec in gymnasium.registry.values()
        if (spec.namespace, spec.name) == (namespace, name)
        and version is not None
        and (spec.version or 0) > version
        and not str(spec.entry_point).startswith("ale_py.")  # Their versions are variants.
    ]
    if not later:
        return None
    newest = max(later, key=lambda spec: spec.version or 0)
    return InputError(
        f"{env_id!r} is retired, and cannot be made. Did you mean {newest.id!r}? Scores may "
        "differ between versions."
    )
