"""The records of what happened, which every layer passes on. No discount includes gamma."""

import enum
from typing import Any, NamedTuple

import numpy as np

from parl_algos.data.specs import ArraySpec, BoundedArraySpec, SpecNest, check_specs

RECURRENT_STATE = "state"
"""In a step's extras: the state in which a recurrent policy met the observation."""
EPISODE_OVER = "episode_over"
"""Likewise: where the game itself ended, if ``last`` also marks each lost life."""
CLONE_ONLY = "clone_only"
"""Likewise: true in a log's rows that lack a reward or a successor, so no critic may learn them."""


class Experience(NamedTuple):
    """Steps of an environment. All fields share their leading axes, such as ``[B]`` or ``[B, T]``.

    Fields hold NumPy arrays, and Paddle tensors once an agent hands them to its algorithm.
    """

    obs: Any
    """What the agent saw: an array, or a tuple or dict of arrays."""
    action: Any
    """What it did."""
    reward: Any
    """The reward of that action, float32."""
    discount: Any
    """Whether to bootstrap, float32: 0 where the episode terminated and 1 otherwise.

    An n-step sample folds the extra powers of gamma into it.
    """
    next_obs: Any
    """The true successor of ``obs``, never the first observation of the next episode."""
    last: Any
    """Where a trace stops, bool: true where the episode ended for any reason."""
    extras: Any = ()
    """Further columns: a dict of arrays or nests, or ``()``.

    A column ``next_x`` belongs to ``next_obs``, as ``x`` does to ``obs``.
    """


class StepType(enum.IntEnum):
    """Where an observation stands in its episode. Arrays hold these as int32."""

    FIRST = 0
    """The observation that a reset gave."""
    MID = 1
    """Neither the first nor the final one."""
    LAST = 2
    """The final observation, after a termination or a time limit."""


class TimeStep(NamedTuple):
    """An observation, with the reward and discount of the step that led to it."""

    step_type: Any
    """A :class:`StepType`."""
    reward: Any
    """The reward of the step that led here."""
    discount: Any
    """0 if that step terminated the episode, and usually 1 otherwise."""
    observation: Any
    """An array, or a tuple or dict of arrays."""


class PolicyStep(NamedTuple):
    """What a policy answered to a :class:`TimeStep`."""

    action: Any
    """The action."""
    state: Any = ()
    """The state of a recurrent policy."""
    info: Any = ()
    """Anything else, such as log-probabilities."""


class Transition(NamedTuple):
    """A time step, the policy's answer, and the time step that followed."""

    time_step: TimeStep
    """The :class:`TimeStep` that the policy saw."""
    action_step: PolicyStep
    """Its :class:`PolicyStep`."""
    next_time_step: TimeStep
    """The :class:`TimeStep` that holds the action's reward and discount."""


class Trajectory(NamedTuple):
    """Consecutive steps, ``[B, T, ...]``. Row t's reward and discount belong to row t's action."""

    step_type: Any
    """The :class:`StepType` of this row's observation."""
    observation: Any
    """An array, or a tuple or dict of arrays."""
    action: Any
    """The action taken there."""
    policy_info: Any
    """The ``info`` of the :class:`PolicyStep`."""
    next_step_type: Any
    """The :class:`StepType` of the observation that followed."""
    reward: Any
    """The reward of the action."""
    discount: Any
    """0 if the action terminated the episode, and usually 1 otherwise."""


def time_step_spec(observation_spec: SpecNest) -> TimeStep:
    """Return the spec of a :class:`TimeStep`: int32 type, float32 reward and discount.

    Raises:
        InputTypeError: ``observation_spec`` is not a spec or a nest of specs.
    """
    check_specs("observation_spec", observation_spec)
    return TimeStep(
        step_type=BoundedArraySpec((), np.int32, StepType.FIRST, StepType.LAST),
        reward=ArraySpec((), np.float32),
        discount=BoundedArraySpec((), np.float32, 0, 1),
        observation=observation_spec,
    )
