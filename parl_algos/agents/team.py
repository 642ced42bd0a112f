"""What the agents that control a whole team share: acting by agent, and the global state."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from parl_algos._base.nest import Nest, NestLike, leaves, map_nest, named_leaves
from parl_algos.agents.observations import Normalize, Observations, is_under
from parl_algos.agents.policy import PolicyAgent
from parl_algos.core import Algorithm
from parl_algos.data import Experience
from parl_algos.data.actions import MASK, MaskLayout
from parl_algos.data.spaces import nest_of_space, parts_of
from parl_algos.data.teams import AGENTS, REWARDS, blank, global_state, is_team
from parl_algos.env.mask_names import mask_in_observation
from parl_algos.errors import InputError, InputTypeError


class TeamAgent(PolicyAgent):
    """Its actor sees only the agents' own observations. The rest of a team's is for learning."""

    observation_space: Any
    action_space: Any

    def __init__(
        self,
        algorithm: Algorithm,
        observation_space: spaces.Dict,
        action_space: spaces.Dict,
        **options: Any,
    ) -> None:
        if not is_team(observation_space):
            raise InputError(
                "observation_space must be a team's, as make_env gives it for a PettingZoo "
                f"environment, got {observation_space!s:.200}"
            )
        normalize = options.pop("normalize_obs", False)
        agents = observation_space[AGENTS]
        for_each_agent = _for_each_agent(normalize, agents)
        super().__init__(algorithm, agents, action_space, normalize_obs=for_each_agent, **options)
        self._normalizes_obs = bool(normalize)
        self.observation_space = observation_space
        self._mask_layouts = {name: MaskLayout(space) for name, space in action_space.items()}
        self._masked_agents: set[str] = set()
        self._states = Observations(
            global_state(observation_space),
            normalize=self._normalizes_obs,
            keep_uint8=bool(getattr(algorithm.model, "accepts_uint8", False)),
            image_parts=getattr(algorithm.model, "state_image_parts", None),
        )

    def act(self, obs: Any, action_mask: np.ndarray | None = None) -> Any:
        """Return training actions, by agent, for a team's observations ``[N, ...]``."""
        return super().act(obs[AGENTS], action_mask)

    def state_dict(self) -> dict[str, Any]:
        """Return all that acting and learning depend on, the global state's statistics included."""
        state = {**super().state_dict(), "global_states": self._states.state_dict()}
        if self._masked_agents:
            state["trained_with_masks"] = sorted(self._masked_agents)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned."""
        super().load_state_dict(state)
        self._states.load_state_dict(state["global_states"])
        masked = state.get("trained_with_masks")
        self._masked_agents = set(masked) if isinstance(masked, list | tuple) else set()

    def start_from(self, state: Mapping[str, Any]) -> None:
        """As :meth:`PolicyAgent.start_from`, with the global state's statistics."""
        super().start_from(state)
        self._states.load_state_dict(state["global_states"])

    def _state_tensors(self, states: Nest) -> Nest:
        return self._states.tensors(states, self._own_actor.place)

    def _measure(self, obs: Any) -> None:
        super()._measure(obs[AGENTS])
        self._states.measure(global_state(obs))

    def _measure_rewards(self, step: Experience, first_copy: int = 0) -> None:
        # Each agent's own: where one wins what another loses, the mean is always 0.
        if self._rewards:
            rewards = step.next_obs[REWARDS]
            agents = rewards.shape[1]
            self._rewards.update(rewards.ravel(), step.last.repeat(agents), first_copy * agents)

    def _choose(
        self, obs: Any, state: ArrayLike | None, mask: Any, rng: np.random.Generator | None
    ) -> Any:
        """Act for the agents that ``obs`` has, and take the others to be away."""
        given = self._by_name("obs", obs[AGENTS] if is_team(obs) else obs)
        if not given:
            raise InputError("obs must hold the observation of at least one agent, got none")
        outer = self._batch_shape(given)
        everyone = {
            name: given[name] if name in given else _repeated(blank(space), outer)
            for name, space in self.observation_space[AGENTS].items()
        }
        if mask is None or isinstance(mask, Mapping):
            mask = self._team_mask(given, self._by_name("action_mask", mask or {}), outer)
        chosen = super()._choose(everyone, state, mask, rng)
        actions = chosen[0] if self.state_size else chosen
        asked = {agent: actions[str(agent)] for agent in (given if is_team(obs) else obs)}
        return (asked, chosen[1]) if self.state_size else asked

    def _by_name(self, argument: str, by_agent: object) -> dict[str, Any]:
        names = list(self.action_space)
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
            first, one = leaves(obs)[0], leaves(blank(self.observation_space[AGENTS][name]))[0]
            shapes[name] = np.shape(first)[:1] if np.ndim(first) > np.ndim(one) else ()
        if len(set(shapes.values())) > 1:
            raise InputError(
                "obs must hold one observation for each agent, or batches of one size, got the "
                f"batch shapes {shapes!s:.200}"
            )
        return next(iter(shapes.values()))

    def _team_mask(
        self, obs: Mapping[str, NestLike], masks: Mapping[str, Any], outer: tuple[int, ...]
    ) -> np.ndarray | None:
        """Join the agents' masks. An agent that is away, or has never had one, needs none."""
        found = {}
        for name, layout in self._mask_layouts.items():
            own = None
            if name in masks:
                own = layout.read(f"the action mask of {name!r}", masks[name], outer)
            elif self._uses_masks():
                own = mask_in_observation(obs.get(name), layout, outer)
            if own is not None:
                found[name] = own
            elif name in obs and name in self._masked_agents:
                raise InputError(
                    f"the agent {name!r} was trained with action masks, and has not learnt which "
                    f"actions are illegal. Pass {MASK}=, a dict by agent, with a flag for each of "
                    f"its {layout.size} options"
                )
        # An older file does not say which agents had masks, so any one of them will do.
        if not found and not self._masked_agents:
            return None
        flags = [
            found.get(name, np.ones((*outer, layout.size), bool))
            for name, layout in self._mask_layouts.items()
        ]
        return np.concatenate(flags, axis=-1)

    def _note_masks(self, extras: Mapping[str, np.ndarray]) -> None:
        super()._note_masks(extras)
        if MASK not in extras:
            return
        is_always_legal = np.all(extras[MASK], axis=0)
        start = 0
        for name, layout in self._mask_layouts.items():
            if not is_always_legal[start : start + layout.size].all():
                self._masked_agents.add(name)
            start += layout.size


def _for_each_agent(normalize: Normalize, agents: spaces.Space) -> Normalize:
    """Turn the keys of an agent's observation into the keys of all agents that have them."""
    if isinstance(normalize, bool):
        return normalize
    paths = [path for path, _ in named_leaves(nest_of_space(agents), "obs")]
    keys = []
    for key in normalize:
        wanted = [f"{name}.{key}" for name in parts_of(agents) or ()]
        found = [each for each in wanted if any(is_under(path, each) for path in paths)]
        keys += found or [key]
    return keys


def _repeated(obs: Nest, outer: tuple[int, ...]) -> Nest:
    return map_nest(lambda leaf: np.broadcast_to(leaf, (*outer, *np.shape(leaf))), obs)
