"""Play a spare copy of a goal environment, and play the same steps again under other goals."""

import collections
import contextlib
import copy
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from parl_algos._base.nest import leaves
from parl_algos._base.spaces import parts_of
from parl_algos._base.types import Nest
from parl_algos._envs.action_masks import ActionMasks
from parl_algos._envs.boundary import Boundary
from parl_algos._envs.legacy_gym import all_layers, as_gymnasium
from parl_algos._envs.masks import MASK, sample_legal
from parl_algos.memory._goal_functions import ACHIEVED, DESIRED, PlainAttributes

_EPISODES = 24
_MOST_STEPS = 64


class Step(NamedTuple):
    """One step as the agent sees it, and what lay beneath the wrappers.

    Attributes:
        inner_achieved: The goal that the innermost layer with goals had achieved afterwards.
        inner_desired: That which it desired afterwards.
        inner_reward: The reward of the layer that defines ``compute_reward``.
    """

    action: Nest
    obs: Mapping[str, Any]
    next_obs: Mapping[str, Any]
    reward: float
    terminated: bool
    info: Mapping[str, Any]
    inner_achieved: np.ndarray
    inner_desired: np.ndarray
    inner_reward: float


class Pair(NamedTuple):
    """A ``real`` step, and the same under the ``goal`` that its episode achieved at some step."""

    real: Step
    relabelled: Step
    goal: np.ndarray


class Trial:
    """Some short episodes of random legal actions. It raises whatever the environment does.

    Attributes:
        steps: All their steps.
    """

    def __init__(self, env: gymnasium.Env, reward_owner: object) -> None:
        self._layers = list(all_layers(env))
        self._goal_layer = [layer for layer in self._layers if _has_goals(layer)][-1]
        self._reward_owner = reward_owner
        self._attributes = PlainAttributes(self._layers)
        self._env = ActionMasks(Boundary(as_gymnasium(env), 0))
        self._action_space = copy.deepcopy(self._env.action_space)
        self._action_space.seed(0)
        self._rng = np.random.default_rng(0)
        self._episodes = [self._play(seed) for seed in range(_EPISODES)]
        self.steps = [step for episode in self._episodes for step in episode]
        self._chosen = self._choose_steps()

    def is_beneath_wrappers(self, layer: object) -> bool:
        """Say whether ``layer`` knows the goals only as no wrapper has changed them."""
        position = [id(each) for each in self._layers].index
        return position(id(layer)) >= position(id(self._goal_layer))

    def with_rewards_moved(self, unit: float) -> list[tuple[Step, Step]]:
        """Return real steps, each with its like whose inner reward is some ``unit``s off."""
        pairs = []
        for seed, index in enumerate(self._chosen):
            offset = unit * (-20, -1, 0.5, 1, 20)[seed % 5]
            played = self._play(seed, index, reward_offset=offset)
            pairs.append((self._episodes[seed][index], played[-1]))
        return pairs

    def under_other_goals(self) -> Iterator[list[Pair]]:
        """Yield pairs for each attribute by which the goal can be set.

        There are none if the environment keeps its goal in another form than it shows, or if a
        seed and the actions do not decide an episode.
        """
        for seed, index in enumerate(self._chosen):
            if not _are_same(self._play(seed, index), self._episodes[seed][: index + 1]):
                return
        for holder, name in self._goal_attributes():
            try:
                pairs = self._pairs(holder, name)
            except Exception:  # The attribute was no goal, and only happened to equal it.
                continue
            if pairs:
                yield pairs

    def _choose_steps(self) -> list[int]:
        """Return a step of each episode. Every other one is its most unusual, such as a crash."""
        usual = np.median([step.reward for step in self.steps])
        chosen = []
        for seed, episode in enumerate(self._episodes):
            oddness = [(step.terminated, abs(step.reward - usual)) for step in episode]
            if seed % 4 == 1:
                chosen.append(oddness.index(max(oddness)))
            elif seed % 4 == 3:
                chosen.append(int(np.argmax([size for _, size in oddness])))
            else:
                chosen.append(int(self._rng.integers(len(episode))))
        return chosen

    def _goal_attributes(self) -> list[tuple[object, str]]:
        """Return the attributes that equal the desired goal, in a layer or in one of its parts."""
        goal = self._play(0, 0)[0].inner_desired
        parts = [part for layer in self._layers for part in vars(layer).values() if _is_part(part)]
        return [
            (holder, name)
            for holder in [*reversed(self._layers), *parts]
            for name, value in _attributes_of(holder).items()
            if _is_near(value, goal)
        ]

    def _pairs(self, holder: object, name: str) -> list[Pair]:
        """Play each chosen step under its own outcome, and under another step's, as the goal."""
        pairs = []
        took_effect = False
        for seed, index in enumerate(self._chosen):
            episode = self._episodes[seed]
            real = episode[index]
            for source in (real, episode[self._rng.integers(len(episode))]):
                goal = source.inner_achieved
                *earlier, step = self._play(seed, index, _goal_setter(holder, name, goal))
                if not _are_same(earlier, episode[:index]):
                    return []
                if not np.array_equal(step.inner_achieved, real.inner_achieved):
                    return []
                # Some tasks draw a new goal once it is reached, so not every step shows ours.
                took_effect |= _is_near(step.inner_desired, goal) and not _is_near(
                    real.inner_desired, goal
                )
                pairs.append(Pair(real, step, source.next_obs[ACHIEVED]))
        return pairs if took_effect else []

    def _play(
        self,
        seed: int,
        final: int | None = None,
        around_final: Callable[
            [], contextlib.AbstractContextManager[None]
        ] = contextlib.nullcontext,
        reward_offset: float = 0.0,
    ) -> list[Step]:
        """Play a new episode or, up to its step ``final``, an earlier one with a change there."""
        self._attributes.restore()
        np.random.seed(seed)
        random.seed(seed)
        obs, _ = self._env.reset(seed=seed)
        mask = self._env.report_action_masks(False)
        steps: list[Step] = []
        for index in range(_MOST_STEPS if final is None else final + 1):
            if final is not None and self._repeats(seed, index, obs):
                action = self._episodes[seed][index].action
            elif mask is None:
                action = self._action_space.sample()
            else:
                action = sample_legal(self._action_space, mask)
            obs = copy.deepcopy(obs)  # An environment may write to the arrays that it gave out.
            if index == final:
                with around_final():
                    step, is_over = self._step(obs, action, reward_offset)
            else:
                step, is_over = self._step(obs, action, 0.0)
            steps.append(step)
            if is_over:
                break
            obs = step.next_obs
            mask = None if mask is None else step.info[MASK]
        return steps

    def _repeats(self, seed: int, index: int, obs: Mapping[str, Any]) -> bool:
        """Say whether an episode has come to where it was, so that its action is legal again."""
        return all(map(np.array_equal, leaves(obs), leaves(self._episodes[seed][index].obs)))

    def _step(self, obs: Mapping[str, Any], action: Nest, offset: float) -> tuple[Step, bool]:
        """Return one step, and whether it ended the episode."""
        with _watched(self._goal_layer, 0.0) as goals, _watched(self._reward_owner, offset) as paid:
            next_obs, reward, terminated, truncated, info = self._env.step(copy.deepcopy(action))
        inner_obs = goals[-1][0]
        step = Step(
            action,
            obs,
            copy.deepcopy(next_obs),
            float(reward),
            bool(terminated),
            dict(info),
            np.array(inner_obs[ACHIEVED]),
            np.array(inner_obs[DESIRED]),
            float(np.sum(paid[-1][1])),
        )
        return step, terminated or truncated


@contextlib.contextmanager
def _replaced(holder: object, name: str, value: object) -> Iterator[None]:
    own = vars(holder)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


@contextlib.contextmanager
def _watched(layer: Any, reward_offset: float) -> Iterator[list[tuple[Any, ...]]]:
    """Gather the results of a layer's ``step``, after adding an offset to its reward."""
    own_step = layer.step
    results: list[tuple[Any, ...]] = []

    def step(action: Nest) -> tuple[Any, ...]:
        obs, reward, *rest = own_step(action)
        results.append((obs, reward + reward_offset if reward_offset else reward, *rest))
        return results[-1]

    with _replaced(layer, "step", step):
        yield results


def _goal_setter(
    holder: object, name: str, goal: np.ndarray
) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Return a context in which the attribute holds ``goal``, in the form that it has now."""

    def set_goal() -> contextlib.AbstractContextManager[None]:
        old = getattr(holder, name)
        new = goal.astype(np.asarray(old).dtype).reshape(np.shape(old))
        return _replaced(
            holder, name, new if isinstance(old, np.ndarray) else type(old)(new.tolist())
        )

    return set_goal


def _has_goals(layer: Any) -> bool:
    space = getattr(layer, "observation_space", None)
    parts = {} if space is None else parts_of(space) or {}
    return ACHIEVED in parts and DESIRED in parts


def _is_part(value: object) -> bool:
    """Say whether an attribute is an object such as a task, which may hold the goal in turn."""
    is_other = callable(value) or isinstance(value, gymnasium.Env | gymnasium.Space)
    return hasattr(value, "__dict__") and not is_other


def _attributes_of(holder: object) -> Mapping[str, object]:
    """Return its own attributes and those of its classes, without running any property."""
    return collections.ChainMap(vars(holder), *(dict(vars(kind)) for kind in type(holder).__mro__))


def _is_near(value: object, goal: np.ndarray) -> bool:
    if isinstance(value, bool) or not isinstance(
        value, int | float | np.number | np.ndarray | tuple | list
    ):
        return False
    try:
        array = np.asarray(value, np.float64)
    except (TypeError, ValueError):
        return False
    return array.size == goal.size and np.allclose(array.ravel(), goal.ravel(), 1e-6, 0)


def _are_same(first: Sequence[Step], second: Sequence[Step]) -> bool:
    def outcomes(steps: Sequence[Step]) -> list[Any]:
        return leaves(tuple((step.next_obs, step.reward, step.terminated) for step in steps))

    return len(first) == len(second) and all(map(np.array_equal, outcomes(first), outcomes(second)))
