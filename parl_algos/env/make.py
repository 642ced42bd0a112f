"""``make_env``, from a name or a factory to a vector environment, and ``check_env``."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from parl_algos._base.checks import MOST_COPIES, check_count, check_size
from parl_algos._base.machine import check_processes_fit
from parl_algos._base.messages import once_each
from parl_algos.data.actions import MASK, sample_legal
from parl_algos.data.spaces import space_to_json, stack_samples
from parl_algos.env.atari import AtariGames, with_fixed_frameskip
from parl_algos.env.batched import BatchedEnv, check_says_autoreset_mode
from parl_algos.env.boundary import Boundary
from parl_algos.env.draws import Draws, OwnDraws
from parl_algos.env.journal import Journal
from parl_algos.env.legacy_gym import is_game
from parl_algos.env.lookup import resolve
from parl_algos.env.masks import ActionMasks
from parl_algos.env.render import check_frame
from parl_algos.env.source import EnvLike, Source, check_env_kwargs
from parl_algos.env.subprocesses import SubprocessVectorEnv
from parl_algos.env.vector import (
    InProcessVectorEnv,
    ResumableVectorEnv,
    call_copies,
    check_seed,
    report_action_masks,
)
from parl_algos.errors import InputError, NonFiniteError, UserError

_DEFAULT_FPS = 30

# With one copy, a batched simulator that mixes up its rows would pass.
_COPIES_TO_CHECK = 7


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

    The seed is spread over the copies, so seeds 0 and 1 share none. It governs ``self.np_random``,
    the spaces, and any generator that a copy makes without a seed. What a constructor draws differs
    from copy to copy, so draw what all must share outside. A generator that a module makes as it is
    imported, and other threads and processes, are out of reach.

    Subprocesses do not run your script again. They get the factory, the classes that it uses and
    the ids that you have registered, so any other set-up belongs in the factory. ``call``,
    ``get_attr`` and ``set_attr`` reach the copies. They ignore Ctrl-C, and end with their parent.

    An environment of gym 0.23 to 0.26 is adapted; ``"gym:CartPole-v1"`` names its id there. Its
    ``done`` is ``truncated`` if ``info["TimeLimit.truncated"]`` is true, and otherwise
    ``terminated``. With an id, ``max_episode_steps`` in ``env_kwargs`` sets the time limit. To
    render MuJoCo without ``MUJOCO_GL``, EGL is tried, and then OSMesa.

    Args:
        env: A Gymnasium id; ``"module:id"``, which imports the module first, and where ``id`` may
            also name a factory in it; an Atari game in any letter case (``"pong"``,
            ``"PongNoFrameskip-v4"``, or ``"ALE/Pong-v5"`` for sticky actions); or a function that
            returns a new Gymnasium or gym environment. Atari games give uint8 observations
            ``[num_envs, 4, 84, 84]`` and ``info["lives"]``, and end after 108,000 frames. A
            PettingZoo parallel environment, or a module that has ``parallel_env``, becomes a team:
            its actions are a dict by agent, as is ``obs["agents"]``, and its reward is their mean.
            An environment that is made already is the one copy, and is never closed. A
            ``VectorEnv``, or a factory of one, is a batched simulator. The factory gets
            ``num_envs`` and ``seed`` if it names them; otherwise the simulator keeps its own size.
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
            if not isinstance(trial, VectorEnv):
                check_frame(trial)
    build = functools.partial(_copy, source, env_kwargs, render, seed or 0)
    factories = [functools.partial(build, i, first_copy + i) for i in range(num_envs)]
    vector: ResumableVectorEnv
    if subprocesses:
        check_processes_fit(f"num_envs={num_envs} with subprocesses", num_envs)
        vector = SubprocessVectorEnv(factories, seed)
    else:
        draws = _draws_of(first_copy, seed or 0)
        first = _build_first(source, env_kwargs, render, draws, num_envs, seed)
        if isinstance(first, VectorEnv):
            return _as_batched(first, seed, draws)
        first_factory = functools.partial(_guarded, first, draws, 0, first_copy)
        vector = InProcessVectorEnv([first_factory, *factories[1:]], seed)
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
            return is_game(made)
    except UserError:
        return False


def _copy(
    source: Source, env_kwargs: dict[str, Any], render: bool, seed: int, index: int, number: int
) -> Journal:
    """Build the copy that is at ``index`` in its vector, and has ``number`` in the whole run."""
    draws = _draws_of(number, seed)
    # The copies run the same code, so one is enough to learn its habits from.
    env = source.build(env_kwargs, render, draws=draws, check_wrappers=index == 0)
    if isinstance(env, VectorEnv):
        env.close()
        raise InputError(f"{source.name} steps all its copies at once, so it needs no subprocesses")
    return _guarded(env, draws, index, number)


def _draws_of(number: int, seed: int) -> Draws:
    return Draws(f"copy {number} of {seed}")


def _guarded(env: gymnasium.Env, draws: Draws, index: int, number: int) -> Journal:
    return Journal(OwnDraws(ActionMasks(Boundary(env, number)), draws), index)


def _build_first(
    source: Source,
    env_kwargs: dict[str, Any],
    render: bool,
    draws: Draws,
    num_envs: int,
    seed: int | None,
) -> gymnasium.Env | VectorEnv:
    """Build the first copy or, as only the result tells, a batched simulator of them all."""
    if source.names("num_envs"):
        # Some simulators, such as EnvPool's, take their seed only here.
        seeded = {"seed": seed} if seed is not None and source.names("seed") else {}
        made = source.build({"num_envs": num_envs, **seeded, **env_kwargs}, render, draws=draws)
        if isinstance(made, VectorEnv):
            return made
        made.close()
    return source.build(env_kwargs, render, draws=draws)


def _as_batched(env: VectorEnv, seed: int | None, draws: Draws) -> BatchedEnv:
    with contextlib.ExitStack() as stack:
        stack.callback(env.close)
        check_says_autoreset_mode(env)
        batched = BatchedEnv(env, seed, draws)
        stack.pop_all()
    return batched


def check_env(
    env: EnvLike,
    episodes: int = 5,
    seed: int = 0,
    env_kwargs: Mapping[str, Any] | None = None,
    *,
    max_steps: int = 10_000,
) -> int:
    """Play random episodes, and raise at the first value that breaks the environment's spaces.

    It accepts, warns of and refuses what training does, in the same words. The one difference is an
    observation outside its bounds, of which training only warns. Where the environment offers
    action masks, they are checked, and only legal actions are played.

    - An observation may be a list, have axes of length 1 added or left out, or have any numbers
      that fit its dtype. Keys that the space lacks draw a warning. Another shape, a missing key, or
      a state outside a discrete space before the episode's end is refused.
    - A reward is any real number that float32 holds, or an array of one. A number as text draws a
      warning.
    - ``terminated`` and ``truncated`` are bools, 0 or 1. None counts as false, with a warning.
    - ``reset`` may lack its info and its parameters, and ``step`` may give the old gym's four
      values.

    The other arguments are those of :func:`make_env`.

    Args:
        episodes: How many to play.
        seed: Seeds the first reset and the actions.
        max_steps: An episode is left after this many steps, so that an endless one ends.

    Returns:
        The number of steps played.

    Raises:
        InputError: Names the value, the episode (from 1) and the step (0 is the reset).
        InputTypeError: A space is of a kind that cannot be trained on.
    """
    episodes = check_count("episodes", episodes)
    max_steps = check_count("max_steps", max_steps)
    seed = check_seed(seed)
    source = resolve(env)
    is_resizable = isinstance(source, Source) and source.names("num_envs")
    copies = _COPIES_TO_CHECK if is_resizable and "num_envs" not in (env_kwargs or {}) else 1
    with once_each(), make_env(env, copies, seed=seed, env_kwargs=env_kwargs) as vector:
        space_to_json(vector.single_observation_space)  # Refuses what a run could not save.
        space_to_json(vector.single_action_space)
        call_copies(vector, "refuse_out_of_bounds")
        try:
            return _play(vector, episodes, seed, max_steps)
        except NonFiniteError as error:
            raise InputError(str(error)) from None


def _play(vector: ResumableVectorEnv, episodes: int, seed: int, max_steps: int) -> int:
    space = vector.single_action_space
    space.seed(seed + 1)
    vector.reset(seed=seed if isinstance(vector, BatchedEnv) else [seed] * vector.num_envs)
    masks: np.ndarray | None = report_action_masks(vector, final=False)
    played = 0
    for _ in range(episodes):
        for _ in range(max_steps):
            if masks is None:
                actions = [space.sample() for _ in range(vector.num_envs)]
            else:
                actions = [sample_legal(space, mask) for mask in masks]
            _, _, terminated, truncated, info = vector.step(stack_samples(space, actions))
            played += 1
            masks = None if masks is None else info[MASK]
            if terminated[0] or truncated[0]:
                break
        else:
            vector.reset()
            masks = report_action_masks(vector, final=False)
    return played
