"""Play a spare copy of a goal environment, and fit the rule of relabelling to its steps."""

import collections
import contextlib
import copy
import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from parl_algos._base.nest import Nest, leaves, named_leaves
from parl_algos.data.actions import MASK, sample_legal
from parl_algos.data.spaces import parts_of
from parl_algos.env.boundary import Boundary
from parl_algos.env.legacy_gym import all_layers, as_gymnasium
from parl_algos.env.masks import ActionMasks
from parl_algos.memory.goal_rule import (
    ACHIEVED,
    ADD_TERMINATED,
    DESIRED,
    MATCH_REWARD,
    FalseRowsError,
    GoalFunction,
    GoalRows,
    GoalRule,
    PlainAttributes,
    is_close,
)

_EPISODES = 24
_MOST_STEPS = 64

_MATCH_GOALS = (
    "Change achieved_goal and desired_goal alike, and give the wrapper a compute_reward and a "
    "compute_terminated that take its goals"
)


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


def fit_to_trial(
    rule: GoalRule, trial: Trial, reward: GoalFunction, terminated: GoalFunction | None
) -> None:
    """Set the rule's scale and endings, so that it gives the steps that the trial played.

    Raises:
        FalseRowsError: No such rule gives them.
    """
    rows = _as_rows(trial.steps)
    rule.note_levels(reward(rows.achieved, rows.desired))
    rule.note_levels(reward(rows.achieved, np.roll(rows.achieved, 1, axis=0)))
    functions = [reward] if terminated is None else [reward, terminated]
    _check_wrapped_goals(
        trial, [each for each in functions if trial.is_beneath_wrappers(each.owner)]
    )
    rule.scale = _scale_of_wrappers(trial, unit=float(np.ptp(rule.levels)) or 1.0)

    for pairs in trial.under_other_goals():
        if _fit_rewards(rule, pairs, reward):
            _check_observations(pairs)
            _check_pairs(rule, pairs, rows)
            return
    _check_linear_observations(trial.steps)
    rule.take_in(rows)


def fit_to_wrappers(rule: GoalRule, env: gymnasium.Env, reward: GoalFunction) -> None:
    """Set the scale of an environment that cannot be played, by asking its reward wrappers.

    Raises:
        FalseRowsError: They do more than shift and scale.
    """
    outside = itertools.takewhile(lambda layer: layer is not reward.owner, all_layers(env))
    inner = (float(np.ptp(rule.levels)) or 1.0) * np.array([0, 1, -20, -1, 0.5, 20])
    outer = inner
    for layer in reversed(list(outside)):
        if isinstance(layer, gymnasium.RewardWrapper):
            outer = np.array([float(layer.reward(each)) for each in outer])
    rule.scale = _rounded(float((outer[1] - outer[0]) / inner[1]))
    if not is_close(outer - outer[0], rule.scale * inner, abs(outer).max()).all():
        raise _bends_rewards()


def _as_rows(steps: Sequence[Step]) -> GoalRows:
    return GoalRows(
        achieved=np.array([step.next_obs[ACHIEVED] for step in steps]),
        desired=np.array([step.obs[DESIRED] for step in steps]),
        next_desired=np.array([step.next_obs[DESIRED] for step in steps]),
        reward=np.array([step.reward for step in steps]),
        terminated=np.array([step.terminated for step in steps]),
    )


def _check_wrapped_goals(trial: Trial, functions: Sequence[GoalFunction]) -> None:
    """Refuse wrappers that change goals so that ``functions``, which lie beneath, misread them."""
    rows = _as_rows(trial.steps)
    achieved = np.array([step.inner_achieved for step in trial.steps])
    desired = np.array([step.inner_desired for step in trial.steps])
    changes_achieved = not _are_equal(rows.achieved, achieved)
    changes_desired = not _are_equal(rows.next_desired, desired)
    if changes_achieved != changes_desired:
        changed = ACHIEVED if changes_achieved else DESIRED
        raise FalseRowsError.because(f"a wrapper changes {changed} alone", _MATCH_GOALS)
    if not changes_achieved:
        return
    outer_goals = np.concatenate([rows.next_desired, np.roll(rows.achieved, 1, axis=0)])
    inner_goals = np.concatenate([desired, np.roll(achieved, 1, axis=0)])
    for function in functions:
        wrapped = function(np.concatenate([rows.achieved] * 2), outer_goals)
        own = function(np.concatenate([achieved] * 2), inner_goals)
        if is_close(wrapped, own, abs(own).max()).mean() < 0.995:  # Rounding can tip a threshold.
            raise FalseRowsError.because(
                f"a wrapper changes the goals, and {function.name} takes the unchanged ones",
                _MATCH_GOALS,
            )


def _are_equal(outer: np.ndarray, inner: np.ndarray) -> bool:
    return outer.size == inner.size and np.allclose(outer.ravel(), inner.ravel(), 1e-6, 0)


def _scale_of_wrappers(trial: Trial, unit: float) -> float:
    """Return the factor by which wrappers pass a change of the reward on."""
    pairs = trial.with_rewards_moved(unit)
    real = np.array([(step.inner_reward, step.reward) for step, _ in pairs])
    moved = np.array([(step.inner_reward, step.reward) for _, step in pairs])
    # Beside the real step, a wrapper's own penalties cancel. But not every task repeats its steps.
    for before in (real, np.roll(moved, 1, axis=0)):
        inner, outer = (moved - before).T
        scale = float(inner @ outer / (inner @ inner))
        if is_close(outer, scale * inner, abs(moved[:, 1]).max()).all():
            return _rounded(scale)
    raise _bends_rewards()


def _bends_rewards() -> FalseRowsError:
    return FalseRowsError.because(
        "a wrapper does more to the reward than shift and scale it",
        "Give that wrapper a compute_reward(achieved_goal, desired_goal, info) for its own rewards",
    )


def _rounded(scale: float) -> float:
    """Drop the noise that float32 rewards leave in a factor such as 1 or 0.1."""
    short = float(f"{scale:.3g}")
    return short if np.isclose(short, scale, rtol=1e-4, atol=0) else scale


def _fit_rewards(rule: GoalRule, pairs: Sequence[Pair], reward: GoalFunction) -> bool:
    """Set the scale and the flat rewards. Say whether the reward follows the goal set."""
    real = _as_rows([pair.real for pair in pairs])
    goals = np.array([pair.goal for pair in pairs])
    computed = reward(real.achieved, goals) - reward(real.achieved, real.desired)
    paid = np.array([pair.relabelled.reward for pair in pairs]) - real.reward
    should_change = ~is_close(computed, np.zeros(1), abs(computed).max())
    responds = should_change & (paid != 0)
    if should_change.any() and not responds.any():
        return False
    if responds.any():
        rule.scale = _rounded(float(np.median(paid[responds] / computed[responds])))
    rule.flat_rewards = np.unique(real.reward[should_change & ~responds].astype(np.float32))
    rule.is_verified = True
    return True


def _check_pairs(rule: GoalRule, pairs: Sequence[Pair], all_rows: GoalRows) -> None:
    """Refuse a task whose steps under other goals are not those that the rule gives."""
    real = _as_rows([pair.real for pair in pairs])
    true = _as_rows([pair.relabelled for pair in pairs])
    goals = np.array([pair.goal for pair in pairs])
    rule.take_in_endings(real.achieved, goals, true.terminated)
    rule.take_in(all_rows)
    rewards, terminated = rule.relabel(real, goals)
    is_wrong = ~is_close(rewards, true.reward, abs(true.reward - real.reward).max())
    if is_wrong.any():
        row = is_wrong.argmax()
        raise FalseRowsError.because(
            f"a step that paid {real.reward[row]:.4g} pays {true.reward[row]:.4g} under another "
            f"goal, where compute_reward implies {rewards[row]:.4g}",
            MATCH_REWARD,
        )
    # A step that reached its real goal may have crashed too, which no row shows. It does no harm:
    # such a step is its episode's last, so the only goal that it is given is the one it reached.
    is_wrong = (terminated != true.terminated) & (terminated | ~real.terminated)
    if is_wrong.any():
        raise FalseRowsError.because(
            "under another goal, episodes end at other steps than hindsight can tell",
            ADD_TERMINATED,
        )


def _other_parts(step: Step) -> dict[str, np.ndarray]:
    others = {key: part for key, part in step.next_obs.items() if key not in (ACHIEVED, DESIRED)}
    return dict(named_leaves(others, "obs"))


def _check_observations(pairs: Sequence[Pair]) -> None:
    for real, relabelled, goal in pairs:
        changed = _other_parts(relabelled)
        for name, part in _other_parts(real).items():
            if not np.array_equal(part, changed[name]):
                raise _depends_on_goal(name)
        is_inner_met = _are_equal(relabelled.inner_achieved, relabelled.inner_desired)
        if is_inner_met and not np.allclose(relabelled.next_obs[DESIRED], goal, 1e-4, 1e-6):
            raise FalseRowsError.because(
                "a wrapper changes the two goals differently", _MATCH_GOALS
            )


def _check_linear_observations(steps: Sequence[Step]) -> None:
    """Where no goal can be set, find at least a copy of the goal, or the way to it."""
    rows = _as_rows(steps)
    achieved = rows.achieved.reshape(len(steps), -1)
    desired = rows.next_desired.reshape(len(steps), -1)
    # With few goals, whatever is drawn for each episode would seem to follow from them.
    if len(np.unique(desired, axis=0)) < desired.shape[1] + 4:
        return
    without_goal = np.column_stack([np.ones(len(steps)), achieved])
    with_goal = np.column_stack([without_goal, desired])
    parts = [_other_parts(step) for step in steps]
    for name in parts[0]:
        numbers = np.array([each[name] for each in parts]).reshape(len(steps), -1)
        if (_is_linear(numbers, with_goal) & ~_is_linear(numbers, without_goal)).any():
            raise _depends_on_goal(name)


def _is_linear(numbers: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Say for each column of ``numbers`` whether it is a linear function of ``inputs``."""
    fitted = inputs @ (np.linalg.pinv(inputs) @ numbers)
    return abs(numbers - fitted).max(axis=0) <= 1e-5 * abs(numbers).max(axis=0)


def _depends_on_goal(name: str) -> FalseRowsError:
    return FalseRowsError.because(
        f"{name} depends on the goal, and only {DESIRED} is replaced",
        f"Show the goal in {DESIRED} alone",
    )
