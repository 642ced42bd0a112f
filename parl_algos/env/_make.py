"""``make_env``: from a name or a factory to a vector environment."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from parl_algos._base.checks import check_count, check_size
from parl_algos._base.limits import MOST_COPIES
from parl_algos._base.ram import check_processes_fit
from parl_algos._envs.action_masks import ActionMasks
from parl_algos._envs.atari import AtariGames
from parl_algos._envs.atari_ids import with_fixed_frameskip
from parl_algos._envs.boundary import Boundary
from parl_algos._envs.draws import Draws, OwnDraws
from parl_algos._envs.journal import Journal
from parl_algos._envs.render import check_frame
from parl_algos._envs.source import EnvLike, Source, check_env_kwargs, resolve
from parl_algos._envs.subprocesses import SubprocessVectorEnv
from parl_algos._envs.vector import InProcessVectorEnv, ResumableVectorEnv, check_seed
from parl_algos.errors import UserError

_DEFAULT_FPS = 30


def make_env(
    env: EnvLike,
    num_envs: int = 1,
    *,
    seed: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    subprocesses: bool = False,
    threads: int | None = None,
    render: bool = False,
    first_copy: int = 0,
) -> ResumableVectorEnv:
    """Make ``num_envs`` copies of an environment, as a ``gymnasium.vector.VectorEnv``.

    It takes actions in the environment's own units, and gives true rewards and whole games. A
    copy whose episode ends is reset in the same step: ``obs[i]`` then begins the next episode,
    and ``info["final_obs"][i]`` is the observation that ended the last. No array that it returns
    is written to again.

    All that a copy returns is checked. ``reset`` and ``step`` raise an ``InputError`` for a value
    that does not fit its space, and a ``NonFiniteError`` for NaN or infinity. Both name the field,
    the copy and the step.

    Beyond Gymnasium's methods it has ``state_dict()``, which gives arrays and JSON values, and
    ``load_state_dict(state)``, which replays the stored episodes and returns the current
    observations. That returns ``None`` where an episode cannot be restored, as on Atari; call
    ``reset`` then.

    Args:
        env: A Gymnasium id; ``"module:id"``, which imports the module first, and where ``id`` may
            also name a factory in it; an Atari game in any letter case (``"pong"``,
            ``"PongNoFrameskip-v4"``, or ``"ALE/Pong-v5"`` for sticky actions); or a function that
            returns a new Gymnasium or gym environment. Atari games give uint8 observations
            ``[num_envs, 4, 84, 84]`` and ``info["lives"]``, and end after 108,000 frames. A
            PettingZoo parallel environment, or a module that has ``parallel_env``, becomes a team:
            its actions are a dict by agent, as is ``obs["agents"]``, and its reward is their mean.
        num_envs: The number of copies.
        seed: Seeds the action spaces and the first ``reset()``. Later resets go on with new starts.
            It also governs what a copy draws from ``np.random`` and ``random``, even as it is
            built; the program's own draws are left alone.
        env_kwargs: Passed to the environment's constructor, the factory, or ALE's
            ``AtariVectorEnv``.
        subprocesses: Step each copy in a process of its own. Atari games use threads instead.
        threads: The threads that step Atari games; by default one for each usable core.
        render: Make ``render()`` return a uint8 frame ``[height, width, 3]`` for each copy, to be
            shown at ``metadata["render_fps"]``. No display is needed.
        first_copy: The number of the first copy, where several calls share out one set of copies.

    Raises:
        InputError: The name is unknown or retired, an argument is out of range or refused, a
            space is too large, or a wrapper learns running statistics.
        InputTypeError: ``env`` is neither a name nor a factory of environments.
        MissingPackageError: The environment or its rendering needs a package that is absent.
    """
    num_envs = check_size("num_envs", num_envs, MOST_COPIES)
    seed = None if seed is None else check_seed(seed)
    threads = None if threads is None else check_count("threads", threads)
    first_copy = check_count("first_copy", first_copy, 0)
    env_kwargs = check_env_kwargs(env_kwargs)
    source = resolve(with_fixed_frameskip(env))
    if not isinstance(source, Source):
        return AtariGames(source, num_envs, seed, env_kwargs, threads, render)
    if render:
        with contextlib.closing(source.build(env_kwargs, render)) as trial:
            check_frame(trial)
    if subprocesses:
        check_processes_fit(f"num_envs={num_envs} with subprocesses", num_envs)
    build = functools.partial(_copy, source, env_kwargs, render, seed or 0)
    factories = [functools.partial(build, i, first_copy + i) for i in range(num_envs)]
    vector = (SubprocessVectorEnv if subprocesses else InProcessVectorEnv)(factories, seed)
    vector.env_fns = factories
    if render and not vector.metadata.get("render_fps"):
        vector.metadata["render_fps"] = _DEFAULT_FPS
    return vector


def is_atari(env: EnvLike, env_kwargs: Mapping[str, Any] | None = None) -> bool:
    """Say whether ``env``, as ``make_env`` takes it, is an Atari game.

    A name is only looked up. A factory is called once, with ``env_kwargs``. What cannot be made
    is not a game: ``make_env`` tells why.
    """
    try:
        source = resolve(env)
        if not isinstance(source, Source):
            return True
        if source.spec is not None:
            return str(source.spec.entry_point).startswith("ale_py.")
        with contextlib.closing(source.build(check_env_kwargs(env_kwargs))) as made:
            return hasattr(made.unwrapped, "ale")
    except UserError:
        return False


def _copy(
    source: Source, env_kwargs: dict[str, Any], render: bool, seed: int, index: int, number: int
) -> Journal:
    """Build the copy that is at ``index`` in its vector, and has ``number`` in the whole run."""
    draws = Draws(f"copy {number} of {seed}")
    # The copies run the same code, so one is enough to learn its habits from.
    env = source.build(env_kwargs, render, draws=draws, check_wrappers=index == 0)
    return Journal(OwnDraws(ActionMasks(Boundary(env, number)), draws), index)
