"""The axis of a team's agents: who is there, whose mask is whose, and what critics see."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from gymnasium import spaces

from parl_algos._base.nest import Nest, NestLike, leaves, map_nest, named_leaves, pick
from parl_algos.agents.observations import Normalize, Observations, is_under
from parl_algos.data import ArraySpec
from parl_algos.data.actions import MASK, MaskLayout
from parl_algos.data.spaces import nest_of_space, split_space
from parl_algos.data.specs import SpecNest
from parl_algos.data.teams import (
    AGENTS,
    GLOBAL_STATE,
    NEXT_GLOBAL_STATE,
    NEXT_PRESENT,
    PRESENT,
    REWARDS,
    STATE,
    TERMINATED,
    blank,
    global_state,
    is_team,
)
from parl_algos.env.mask_names import mask_in_observation
from parl_algos.errors import InputError, InputTypeError
from parl_algos.models.network import Traits


class Roster:
    """The agents of a PettingZoo environment, in the order of their names.

    Attributes:
        own_spaces: Each agent's observation space, which is all that acting sees.
        global_states: Turns global states into a critic's input.
        masked: The agents for which a mask has ruled out an action in training.
    """

    def __init__(
        self, observation_space: Any, action_space: Any, normalize: Normalize, traits: Traits
    ) -> None:
        self.own_spaces: spaces.Dict = observation_space[AGENTS]
        self.global_states = Observations(
            global_state(observation_space),
            normalize=bool(normalize),
            keep_uint8=traits.accepts_uint8,
            image_parts=traits.state_image_parts,
        )
        self.masked: set[str] = set()
        self._visible_spaces = {
            name: cast(spaces.Space, split_space(space, traits.critic_only)[0])
            for name, space in self.own_spaces.items()
        }
        self._has_state = STATE in observation_space.spaces
        self._mask_layouts = {name: MaskLayout(space) for name, space in action_space.items()}
        parts = [len(leaves(nest_of_space(space))) for space in self.own_spaces.values()]
        self._agent_of_part = np.repeat(np.arange(len(parts)), parts)

    def columns(self) -> dict[str, SpecNest]:
        """Return the specs of the columns that a team's rows have."""
        flags = ArraySpec(len(self.own_spaces), np.bool_)
        rewards = ArraySpec(len(self.own_spaces))
        columns: dict[str, SpecNest] = {
            PRESENT: flags,
            NEXT_PRESENT: flags,
            REWARDS: rewards,
            TERMINATED: flags,
        }
        if self._has_state:
            columns[GLOBAL_STATE] = columns[NEXT_GLOBAL_STATE] = self.global_states.spec
        return columns

    def keys_of_all(self, own_keys: Sequence[str]) -> list[str]:
        """Turn the keys of an agent's observation into the keys of all agents that have them."""
        paths = [path for path, _ in named_leaves(nest_of_space(self.own_spaces), "obs")]
        keys = []
        for key in own_keys:
            wanted = [f"{name}.{key}" for name in self.own_spaces]
            found = [each for each in wanted if any(is_under(path, each) for path in paths)]
            keys += found or [key]
        return keys

    def measure(self, own: Observations, obs: Nest, extras: Mapping[str, Any]) -> None:
        """Add rows to the statistics, but for the blanks of agents that are away."""
        present = extras[PRESENT]
        rows_of_parts = present.T[self._agent_of_part]
        own.measure(obs, rows_of_parts)
        if self._has_state:
            rows = [present.any(axis=1)] * len(self.global_states.parts)
            self.global_states.measure(extras[GLOBAL_STATE], rows)
        else:
            self.global_states.measure(obs, rows_of_parts)

    def note_masks(self, masks: np.ndarray) -> None:
        """Note the agents for which ``masks``, ``[N, mask_size]``, rule an action out."""
        is_always_legal = np.all(masks, axis=0)
        start = 0
        for name, layout in self._mask_layouts.items():
            if not is_always_legal[start : start + layout.size].all():
                self.masked.add(name)
            start += layout.size

    def complete(self, obs: Any, mask: Any, uses_masks: bool) -> tuple[Nest, NestLike | None]:
        """Return observations and one mask for everyone. Agents that ``obs`` lacks are away."""
        given = self._by_name("obs", own_observations(obs))
        if not given:
            raise InputError("obs must hold the observation of at least one agent, got none")
        outer = self._batch_shape(given)
        everyone = {
            name: given[name] if name in given else _repeated(blank(space), outer)
            for name, space in self.own_spaces.items()
        }
        if mask is None or isinstance(mask, Mapping):
            masks = self._by_name("action_mask", mask or {})
            mask = self._joined_masks(given, masks, outer, uses_masks)
        return everyone, mask

    def _by_name(self, argument: str, by_agent: object) -> dict[str, Any]:
        names = list(self.own_spaces)
        if not isinstance(by_agent, Mapping):
            raise InputTypeError(
                f"{argument} must be a dict by agent, of {names!s:.200}, got {by_agent!r:.80}"
            )
        for agent in by_agent:
            if str(agent) not in names:
                raise InputError(
                    f"{argument} holds the agent {agent!r}, which was not declared: the policy has "
                    f"{names!s:.200}. Leave it out, or train with it in possible_agents"
                )
        return {str(agent): value for agent, value in by_agent.items()}

    def _batch_shape(self, given: Mapping[str, NestLike]) -> tuple[int, ...]:
        """Return ``(B,)`` for a batch, and ``()`` for one observation."""
        shapes = {}
        for name, obs in given.items():
            visible = blank(self._visible_spaces[name])
            first = leaves(obs)[0]
            with contextlib.suppress(LookupError, TypeError, ValueError):  # as_batch names that.
                first = leaves(pick(visible, obs))[0]
            single = leaves(visible)[0]
            shapes[name] = np.shape(first)[:1] if np.ndim(first) > np.ndim(single) else ()
        if len(set(shapes.values())) > 1:
            raise InputError(
                "obs must hold one observation for each agent, or batches of one size, got the "
                f"batch shapes {shapes!s:.200}"
            )
        return next(iter(shapes.values()))

    def _joined_masks(
        self,
        obs: Mapping[str, NestLike],
        masks: Mapping[str, Any],
        outer: tuple[int, ...],
        uses_masks: bool,
    ) -> np.ndarray | None:
        """An agent that is away, or has never had a mask, needs none."""
        found = {}
        for name, layout in self._mask_layouts.items():
            own = None
            if name in masks:
                own = layout.read(f"the action mask of {name!r}", masks[name], outer)
            elif uses_masks:
                own = mask_in_observation(obs.get(name), layout, outer)
            if own is not None:
                found[name] = own
            elif name in obs and name in self.masked:
                raise InputError(
                    f"the agent {name!r} was trained with action masks, and has not learnt which "
                    f"actions are illegal. Pass {MASK}=, a dict by agent, with a flag for each of "
                    f"its {layout.size} options"
                )
        # An older file does not say which agents had masks, so any one of them will do.
        if not found and not self.masked:
            return None
        flags = [
            found.get(name, np.ones((*outer, layout.size), bool))
            for name, layout in self._mask_layouts.items()
        ]
        return np.concatenate(flags, axis=-1)


def own_observations(obs: Any) -> Any:
    """Return the agents' observations by name, from those or from a whole team's."""
    return obs[AGENTS] if is_team(obs) else obs


def _repeated(obs: Nest, outer: tuple[int, ...]) -> Nest:
    return map_nest(lambda leaf: np.broadcast_to(leaf, (*outer, *np.shape(leaf))), obs)
