"""``Learner``: a run whose steps come from the user's own loop."""

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

from gymnasium import Space
from gymnasium.vector import AutoresetMode, VectorEnv
from numpy.typing import ArrayLike

from parl_algos._base.checks import check_count, check_number
from parl_algos._base.files import StrPath
from parl_algos._base.messages import option
from parl_algos._base.nest import NestLike
from parl_algos.agents import PolicyAgent
from parl_algos.collect import Feed
from parl_algos.collect.stream_feed import StreamFeed
from parl_algos.collect.streams import StreamName, check_flag
from parl_algos.data.spaces import is_space, map_space
from parl_algos.env.infos import info_value
from parl_algos.env.legacy_gym import convert_space
from parl_algos.env.source import EnvLike
from parl_algos.errors import InputError, InputTypeError
from parl_algos.run.build import ModelLike
from parl_algos.run.callbacks import SUCCESS, success_share
from parl_algos.run.loop import CallbackLike, as_callbacks
from parl_algos.run.one_run import Resume, check_resume, open_run
from parl_algos.run.recipes.base import Recipe
from parl_algos.run.request import Request
from parl_algos.run.store.config import read_json
from parl_algos.run.store.folder import RunFolder

# What each of these needs of an environment.
_NEEDS_AN_ENVIRONMENT = {
    "dataset": "learns from no live steps; train on it first, and pass that run as init_from",
    "her_goals": "needs an environment that computes rewards",
    "life_ends_return": "needs an environment that counts lives",
}


class Decision(NamedTuple):
    """What :meth:`Learner.ask` returns."""

    action: Any
    """A sample of the action space, in the plant's own units."""
    id: int
    """For :meth:`Learner.tell`. No two decisions of a run share one."""


class Plant(VectorEnv):
    """Stands where a run has its environment, and has only the spaces."""

    def __init__(self, spaces: tuple[Space, Space]) -> None:
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.num_envs = 1
        self.single_observation_space, self.single_action_space = spaces


class Learner:
    """Trains an agent inside a loop of your own, which asks for actions and tells their results.

    It keeps an ordinary run's folder. Use it in a ``with`` block, or call :meth:`close`. Any thread
    may call it. Learning happens inside :meth:`tell`, and other calls wait meanwhile.

    The other arguments are those of :func:`~parl_algos.train`.

    Args:
        algo: Any algorithm for one agent that plays its steps, such as ``ppo`` or ``sac``.
        observation_space: Of one plant.
        action_space: Likewise, in its own units.
        max_open: The most decisions that may wait for a result, or behind one that does.
        checkpoint_seconds: Besides ``checkpoint_every``, a call that comes this long after the
            latest checkpoint writes another.
        eval_env: Evaluate on this simulator. Without one, the run is never evaluated.
        **settings: The algorithm's hyperparameters. ``num_envs`` is the number of streams to
            expect. With more, n-step returns get shorter, and a recurrent replay algorithm refuses.

    Attributes:
        agent: The :class:`~parl_algos.agents.PolicyAgent`, whose ``predict`` may be called at any
            time.

    Raises:
        UserError: An argument, a setting or the folder cannot be used. Nothing has been written.
    """

    def __init__(
        self,
        algo: str | type[Recipe],
        observation_space: Space,
        action_space: Space,
        *,
        max_open: int = 10_000,
        checkpoint_seconds: float = 60.0,
        model: ModelLike | None = None,
        eval_env: EnvLike | None = None,
        callbacks: Iterable[CallbackLike] = (),
        init_from: StrPath | PolicyAgent | None = None,
        run_dir: StrPath | None = None,
        resume: Resume = False,
        same_task: bool = False,
        config: StrPath | None = None,
        progress: bool = True,
        **settings: object,
    ) -> None:
        most_open = check_count("max_open", max_open)
        self._checkpoint_seconds = check_number("checkpoint_seconds", checkpoint_seconds, 0)
        plant = Plant(_checked_spaces(observation_space, action_space))
        request = Request.of(
            algo, plant, None, None, eval_env, model, settings, init_from, same_task
        )
        if config is not None:
            request = request.over_config_file(config)
        for name, need in _NEEDS_AN_ENVIRONMENT.items():
            if request.settings.get(name):
                raise InputError(f"a Learner cannot take {option(name)}, which {need}")
        check_resume(resume, run_dir)
        folder = None if run_dir is None else RunFolder(run_dir)
        stored = read_json(folder.config) if resume and folder and folder.config.is_file() else {}
        plant.num_envs = request.settings.get("num_envs", stored.get("num_envs", 1))
        hooks = as_callbacks(callbacks)

        def feed(env: VectorEnv, agent: PolicyAgent, *, clip_rewards: bool, **_: object) -> Feed:
            return StreamFeed(agent, env.num_envs, most_open, clip_rewards=clip_rewards)

        self._lock = threading.RLock()
        self._is_closed = False
        self._has_ended = False
        with contextlib.ExitStack() as files:
            self._opened = open_run(request, folder, resume, hooks, progress, files, collector=feed)
            self._loop = self._opened.loop
            self._feed = cast(StreamFeed, self._loop.feed)
            self.agent = self._loop.run.agent
            with self._opened.learning(), self._loop.guarded():
                self._loop.start()
                self._end_if_over()
            self._files = files.pop_all()
        self._saved_at = time.monotonic()

    @property
    def run_dir(self) -> Path:
        """The run's folder."""
        return self._loop.run.run_dir

    @property
    def steps(self) -> int:
        """The results that have come in and wait for no other, over all streams and resumes."""
        with self._lock:
            return self._feed.steps + len(self._feed.streams.released)

    @property
    def finished(self) -> bool:
        """Whether the run has taken its ``steps``, or was stopped. It then only serves."""
        return self._has_ended

    @property
    def open_decisions(self) -> list[int]:
        """The ids that may still be told or dropped, those from before a restart included."""
        with self._lock:
            return self._feed.streams.open_ids()

    def ask(
        self,
        obs: NestLike,
        action_mask: NestLike | None = None,
        stream: StreamName = 0,
        *,
        episode_start: bool = False,
    ) -> Decision:
        """Choose an action. It explores until the run is :attr:`finished`, and then is the best.

        Args:
            obs: One observation, in the plant's units.
            action_mask: True or 1 for each legal option, ``[mask_size]``.
            stream: A number or a name for the plant. Its decisions follow the order of these calls.
            episode_start: Whether ``obs`` begins an episode. Say so if the last one's ending may
                never be told; or, for a recurrent policy, has not been told yet.

        Raises:
            UserError: An argument does not fit its space, or ``max_open`` decisions are waiting.
                Nothing has changed.
        """
        with self._lock:
            self._check_is_open()
            starts = check_flag("episode_start", episode_start)
            turn = self._feed.streams.ask(obs, action_mask, stream, starts, not self._has_ended)
            actions = self.agent.to_env(turn.action)
            action = map_space(lambda _, rows: rows[0].copy(), self.agent.action_space, actions)
            self._save_if_due()
            return Decision(action, turn.id)

    def tell(
        self,
        id: int,
        reward: ArrayLike,
        next_obs: NestLike,
        terminated: bool = False,
        truncated: bool = False,
        *,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        """Report what came of a decision, at any time and in any order, and learn what can be.

        Args:
            id: That of the :class:`Decision`.
            reward: One finite number.
            next_obs: The observation that followed; at an episode's end, its last one.
            terminated: Whether the episode ended, with nothing more to earn.
            truncated: Whether it was only cut off, as by a time limit.
            info: At an episode's end: ``is_success``, and the keys of ``log_info``.

        Raises:
            UserError: The id is unknown or was told before, or a value does not fit. Nothing has
                changed.
            NonFiniteError: Learning gave NaN. The learner is closed, at its last good checkpoint.
        """
        with self._lock:
            self._check_is_open()
            if isinstance(info, Mapping):
                success_share(info_value(info, SUCCESS))
            self._feed.streams.tell(id, reward, next_obs, terminated, truncated, info)
            self._learn()

    def drop(self, id: int) -> None:
        """Give up on a decision's result. No return is carried across it.

        Raises:
            UserError: The id is unknown or was told before. Nothing has changed.
        """
        with self._lock:
            self._check_is_open()
            self._feed.streams.drop(id)
            self._learn()

    def save(self) -> None:
        """Write a checkpoint now, with the decisions that are open."""
        with self._lock:
            self._check_is_open()
            if self._has_ended:
                return
            with self._working():
                self._take_all()
                self._opened.checkpoints.save(self._loop.run)
            self._saved_at = time.monotonic()

    def close(self) -> None:
        """Write a checkpoint, and release the folder. A second call does nothing."""
        with self._lock:
            if self._is_closed:
                return
            if not self._has_ended:
                with self._working():
                    self._take_all()
                    self._loop.run.stop()
            self._release()

    def __enter__(self) -> "Learner":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _learn(self) -> None:
        if self._has_ended:
            self._feed.streams.released.clear()
            return
        if self._is_ready():
            with self._working():
                while self._loop.goes_on and self._is_ready():
                    self._loop.advance()
        self._save_if_due()

    def _save_if_due(self) -> None:
        if time.monotonic() - self._saved_at >= self._checkpoint_seconds:
            self.save()

    def _is_ready(self) -> bool:
        run = self._loop.run
        return self._feed.is_ready(run.settings.steps - run.step)

    def _take_all(self) -> None:
        """Count and log the results of a rollout that is not full yet."""
        while self._loop.goes_on and self._feed.streams.released:
            self._loop.advance()

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """Do a piece of the run's loop. As in ``train``, an error or a signal ends the run."""
        try:
            with self._opened.learning(), self._loop.guarded():
                yield
                self._end_if_over()
        except BaseException:
            self._release()
            raise

    def _end_if_over(self) -> None:
        if not self._loop.goes_on:
            self._has_ended = True
            self._loop.run._hook_ran_since_save = True  # Decisions have come, if no step has.
            self._loop.end()

    def _release(self) -> None:
        self._is_closed = True
        self._files.close()

    def _check_is_open(self) -> None:
        if self._is_closed:
            raise InputError(
                f"this learner is closed; to go on, make another with {option('resume', True)}"
            )


def _checked_spaces(observation_space: Space, action_space: Space) -> tuple[Space, Space]:
    for name, space in (("observation_space", observation_space), ("action_space", action_space)):
        if not is_space(space):
            raise InputTypeError(f"{name} must be a Gymnasium space, got {space!r:.80}")
    return convert_space(observation_space), convert_space(action_space)
