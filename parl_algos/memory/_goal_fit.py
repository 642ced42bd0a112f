"""Fit the rule of relabelling to a trial, and refuse a task that it cannot describe."""

import itertools
from collections.abc import Sequence

import gymnasium
import numpy as np

from parl_algos._base.nest import named_leaves
from parl_algos._envs.legacy_gym import all_layers
from parl_algos.memory._goal_functions import ACHIEVED, DESIRED, FalseRowsError, GoalFunction
from parl_algos.memory._goal_rule import ADD_TERMINATED, MATCH_REWARD, GoalRows, GoalRule, is_close
from parl_algos.memory._goal_trial import Pair, Step, Trial

_MATCH_GOALS = (
    "Change achieved_goal and desired_goal alike, and give the wrapper a compute_reward and a "
    "compute_terminated that take its goals"
)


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
