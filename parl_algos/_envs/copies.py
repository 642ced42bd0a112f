"""Open an environment's copies in this process: all of them, or none."""

import contextlib
import weakref
from collections.abc import Callable, Sequence

import gymnasium
import psutil

from parl_algos._base.ram import check_fits_in_ram
from parl_algos._base.spelling import option
from parl_algos._envs.legacy_gym import layers
from parl_algos.errors import InputError

# After this many copies, their memory tells what the rest will take.
_SAMPLE = 256


class OneCopyError(InputError):
    """The environment can be made once, but not a second time beside the first."""


def open_copies(factories: Sequence[Callable[[], gymnasium.Env]]) -> list[gymnasium.Env]:
    """Call each factory. After an error, the copies made so far are closed."""
    copies: list[gymnasium.Env] = []
    with contextlib.ExitStack() as stack:
        copies.append(factories[0]())
        stack.callback(copies[0].close)
        process = psutil.Process()
        used_at_first = process.memory_info().rss
        for factory in factories[1:]:
            copies.append(_open_another(factory, len(copies)))
            if is_same_env(copies[-1], copies[-2]) or is_same_env(copies[-1], copies[0]):
                raise OneCopyError(
                    "env returned the same object twice; it must make a new environment each "
                    "time, as `lambda: MyEnv()` does"
                )
            stack.callback(copies[-1].close)
            if len(copies) == _SAMPLE:
                each = (process.memory_info().rss - used_at_first) // _SAMPLE
                needed = each * (len(factories) - _SAMPLE)
                check_fits_in_ram(f"num_envs={len(factories)}", needed, "use fewer copies")
        stack.pop_all()
    return copies


def spare_copy(vector: gymnasium.vector.VectorEnv) -> gymnasium.Env | Callable[[], gymnasium.Env]:
    """Return a function that gives a further copy in this process, which ends with ``vector``.

    Where there can be no further one, return the first of ``vector``'s own, to be cloned.
    """
    if not hasattr(vector, "env_fns"):
        raise InputError("hindsight needs a goal environment, and an Atari game is none")
    in_process = getattr(vector, "envs", [])
    try:
        spare = vector.env_fns[0]()
    except Exception:
        if not in_process:
            raise
        return in_process[0]
    if any(is_same_env(spare, each) for each in in_process):
        return in_process[0]
    weakref.finalize(vector, spare.close)
    return lambda: spare


def is_same_env(first: gymnasium.Env, second: gymnasium.Env) -> bool:
    """Say whether two environments wrap one object."""
    return innermost(first) is innermost(second)


def innermost(env: gymnasium.Env) -> object:
    """Return the user's own object, beneath all wrappers and adapters."""
    if hasattr(env.unwrapped, "parallel_env"):
        adapted = env.unwrapped.parallel_env
        return getattr(adapted, "unwrapped", adapted)
    return list(layers(getattr(env.unwrapped, "legacy", env.unwrapped)))[-1]


def _open_another(factory: Callable[[], gymnasium.Env], opened: int) -> gymnasium.Env:
    try:
        return factory()
    except Exception as error:
        raise OneCopyError(
            f"the environment cannot be made again while {opened} of it are open "
            f"({type(error).__name__}: {error}). If only one may be open, train with "
            f"{option('num_envs', 1)} and {option('eval_every', 0)}."
        ) from error
