"""The one adapter from PettingZoo's parallel environments to Gymnasium's interface."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from parl_algos._base.attributes import close_if_possible, module_of
from parl_algos._base.checks import has_method
from parl_algos._base.nest import Nest
from parl_algos.data.actions import MASK, MaskLayout
from parl_algos.data.spaces import check_space
from parl_algos.data.teams import (
    AGENT_RETURNS,
    AGENTS,
    PRESENT,
    REWARDS,
    STATE,
    TERMINATED,
    blank,
    team_space,
)
from parl_algos.env.boundary import brief
from parl_algos.env.infos import Info, Options
from parl_algos.env.legacy_gym import convert_space, core_of, render_mode_of
from parl_algos.env.mask_names import Place, as_flags, attributes_of, can_ask, is_offer, keys_of
from parl_algos.errors import InputError

_SUCCESS = "is_success"


def has_several_agents(env: object) -> bool:
    """Say whether ``env`` is of PettingZoo, where each agent's space comes from a method."""
    return not isinstance(env, type) and has_method(env, "action_space")


class Team(gymnasium.Env):
    """Steps all agents of a ``ParallelEnv`` as one. Its reward is the mean of theirs.

    Attributes:
        parallel_env: The environment.
    """

    def __init__(self, env: Any) -> None:
        if not has_method(env, "observation_space"):
            raise InputError(
                "with several agents, observation_space must be a method that takes an agent, as "
                f"action_space is, got {brief(getattr(env, 'observation_space', None))}"
            )
        self.parallel_env = env
        self.metadata = dict(getattr(env, "metadata", {}))
        self._ids = _ids_by_name(env)
        own = {name: _checked(env.observation_space(id)) for name, id in self._ids.items()}
        actions = [(name, _checked(env.action_space(id))) for name, id in self._ids.items()]
        self._state_space = _state_space(env)
        self.observation_space = team_space(own, self._state_space)
        self.action_space = spaces.Dict(copy.deepcopy(actions))
        self._blanks = {name: blank(space) for name, space in own.items()}
        self._mask_layouts = {name: MaskLayout(space) for name, space in actions}
        self._any_name = False
        self._mask_attributes: list[Place] = []
        self._latest: tuple[Mapping[Any, Nest], Mapping[Any, Info]] = {}, {}
        self._masked: set[str] = set()
        self._has_ended = np.zeros(len(own), bool)
        self._present = np.zeros(len(own), bool)
        self._returns = np.zeros(len(own))
        self._parting_infos: dict[Any, Info] = {}  # Of the agents that left during this episode.

    @property
    def render_mode(self) -> str | None:  # type: ignore[override]
        """That of the environment."""
        return render_mode_of(self._core)

    @render_mode.setter
    def render_mode(self, mode: str | None) -> None:
        self._core.render_mode = mode

    @property
    def _core(self) -> Any:
        return core_of(self.parallel_env)

    def __str__(self) -> str:
        return str(self.metadata.get("name", type(self._core).__name__))

    def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[Nest, Info]:
        """Begin an episode. Each gets a seed of its own, so that any can be played again."""
        super().reset(seed=seed)
        result = self.parallel_env.reset(seed=int(self.np_random.integers(2**31)), options=options)
        obs, infos = self._by_agent("reset", result, "observations", "infos")
        self._returns[:] = 0
        self._present[:] = False
        self._has_ended[:] = False
        self._parting_infos = {}
        nobody = np.zeros(len(self._ids), bool)
        observed = self._observe(obs, np.zeros(len(self._ids)), nobody, nobody)
        if not self._present.any():
            raise InputError("env.agents is empty after reset; list there the agents that act")
        return observed, self._masks(obs, infos)

    def step(self, action: Any) -> tuple[Nest, float, bool, bool, Info]:
        """Give each agent that is present its action. The episode ends when none is left."""
        acting = self._present
        pairs = zip(self._ids.items(), acting, strict=True)
        result = self.parallel_env.step({id: action[name] for (name, id), acts in pairs if acts})
        fields = "observations", "rewards", "terminations", "truncations", "infos"
        obs, rewards, terminations, truncations, infos = self._by_agent("step", result, *fields)
        reward = self._column("rewards", rewards, acting)
        terminated = self._column("terminations", terminations, acting) > 0
        truncated = self._column("truncations", truncations, acting) > 0

        observed = self._observe(obs, reward, terminated, truncated)
        self._returns += reward
        for id, has_left in zip(self._ids.values(), acting & ~self._present, strict=True):
            if has_left and infos.get(id):
                self._parting_infos[id] = copy.copy(infos[id])
        info = self._masks(obs, infos)
        is_over = not self._present.any()
        if is_over:
            info |= self._last_info(infos)
        is_terminal = is_over and bool(terminated[acting].all())
        return observed, float(reward.mean()), is_terminal, is_over and not is_terminal, info

    def render(self) -> Any:
        """Render the environment."""
        return self.parallel_env.render()

    def close(self) -> None:
        """Close the environment."""
        close_if_possible(self.parallel_env)

    def _by_agent(self, method: str, result: Any, *fields: str) -> list[Mapping[Any, Any]]:
        """Check that a result is a dict of declared agents for each of ``fields``."""
        is_whole = isinstance(result, tuple | list) and len(result) == len(fields)
        if not (is_whole and all(isinstance(each, Mapping) for each in result)):
            raise InputError(
                f"{method} must return ({', '.join(fields)}), each a dict by agent, "
                f"got {brief(result)}"
            )
        # Observations and infos may have further keys, such as "common".
        for field, agents in [
            *zip(fields[1:-1], result[1:], strict=False),
            ("agents", self._agents()),
        ]:
            for agent in agents:
                if str(agent) not in self._ids:
                    raise InputError(
                        f"after {method}, the {field} hold the agent {agent!r}, which was not "
                        f"declared; add it to possible_agents, which has {list(self._ids)!s:.200}"
                    )
        return list(result)

    def _agents(self) -> list[Any]:
        if not hasattr(self.parallel_env, "agents"):
            raise InputError("the environment must keep the agents that still act in self.agents")
        return self.parallel_env.agents

    def _column(self, field: str, values: Mapping[Any, Any], acting: np.ndarray) -> np.ndarray:
        """Return one number for each agent: 0 for one that has none and did not act."""
        column = np.zeros(len(self._ids))
        for i, id in enumerate(self._ids.values()):
            if acting[i] or id in values:
                value = np.asarray(values.get(id))
                if value.size != 1 or value.dtype.kind not in "biuf":
                    raise InputError(
                        f"step's {field} must hold one number for each agent that acted, but for "
                        f"{id!r} they hold {brief(values.get(id))}"
                    )
                column[i] = value.item()
        return column

    def _observe(
        self,
        obs: Mapping[Any, Nest],
        reward: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
    ) -> dict[str, Any]:
        listed = set(self._agents())
        acted = self._present
        ended = terminated | truncated
        self._present = np.array([id in listed for id in self._ids.values()]) & ~ended
        self._has_ended = (self._has_ended | ended) & ~self._present
        is_cut_off = acted & ~self._present & ~terminated
        for i, id in enumerate(self._ids.values()):
            if self._present[i] and id not in obs:
                raise InputError(f"the agent {id!r} is in env.agents, but has no observation")
            if is_cut_off[i] and id not in obs:
                raise InputError(
                    f"the agent {id!r} left without terminating, so its return goes on from its "
                    "final observation, but step gave none. Return one for each agent that acted"
                )
        # One that has just left keeps its final observation, to bootstrap from.
        own = dict(self._blanks)
        for (name, id), is_seen in zip(self._ids.items(), acted | self._present, strict=True):
            if is_seen and id in obs:
                own[name] = obs[id]
        is_terminal = acted.any() and not self._present.any() and terminated[acted].all()
        if is_terminal:  # So it is for those that are away, and never had an ending of their own.
            terminated = terminated | ~self._has_ended
        observed = {
            AGENTS: own,
            PRESENT: self._present.astype(np.int8),
            REWARDS: reward.astype(np.float32),
            TERMINATED: terminated.astype(np.int8),
        }
        if self._state_space is not None:
            # Nothing bootstraps from a terminal state, and a game may have torn itself down.
            observed[STATE] = blank(self._state_space) if is_terminal else self.parallel_env.state()
        return observed

    def find_masks(self, any_name: bool) -> Info:
        """Return the latest info's masks, and with ``any_name`` look in every place from now on."""
        self._any_name = False
        if any_name:
            self.look_for_masks_everywhere()
        return self._masks(*self._latest)

    def look_for_masks_everywhere(self) -> None:
        """From now on, take masks under any of their names, and from the game's attributes."""
        self._any_name = True
        owners = [self.parallel_env, self._core]
        self._mask_attributes = [place for owner in owners for place in attributes_of(owner)]

    def spaces_of(self, name: str) -> tuple[gymnasium.Space, gymnasium.Space]:
        """Return one agent's observation space and action space."""
        return self.observation_space[AGENTS][name], self.action_space[name]  # type: ignore[index]

    def _masks(self, obs: Mapping[Any, Nest], infos: Mapping[Any, Info]) -> Info:
        """Return an info with a mask for every agent, if any agent has ever offered one."""
        self._latest = obs, infos
        masks = {}
        for (name, id), acts in zip(self._ids.items(), self._present, strict=True):
            layout = self._mask_layouts[name]
            if not layout.size:
                continue
            mask = self.offered_mask(name, obs.get(id), infos.get(id), acts)
            if mask is not None:
                self._masked.add(name)
            # Whoever has no turn may have no legal action either. None is refused further up.
            is_binding = name in self._masked and (acts or (mask is not None and np.any(mask)))
            masks[name] = mask if is_binding else np.ones(layout.size, bool)
        return {MASK: masks} if self._masked else {}

    def offered_mask(self, name: str, obs: object, info: object, acts: bool) -> Any:
        """Return one agent's flags, as yet unchecked, or None."""
        layout = self._mask_layouts[name]
        if not layout.size:
            return None
        # The game may know nothing of an agent that is away.
        places = [*keys_of(obs, info), *(self._mask_attributes if acts else ())]
        for place in sorted(places, key=Place.rank):
            if place.owner is not None:
                value = _value_for_agent(place, self._ids[name])
            elif self._any_name or place.is_original():
                value = place.value(obs, info)
            else:
                continue
            if is_offer(place, value, layout):
                return as_flags(place, f"{place} of the agent {name!r}", value, layout)
        return None

    def _last_info(self, infos: Mapping[Any, Info]) -> Info:
        infos = dict(infos)
        for id, parting_info in self._parting_infos.items():
            infos[id] = infos.get(id) or parting_info
        info: Info = {str(agent): its_info for agent, its_info in infos.items()}
        reports = [each for each in infos.values() if isinstance(each, Mapping)]
        if successes := [report[_SUCCESS] for report in reports if _SUCCESS in report]:
            info[_SUCCESS] = all(successes)
        return {**info, AGENT_RETURNS: dict(zip(self._ids, self._returns.tolist(), strict=True))}


def _value_for_agent(place: Place, id: object) -> object:
    """Ask a method that takes an agent, or look the agent up in a dict by agent."""
    if can_ask(place, id):
        return place.member()(id)
    by_agent = place.value(None, None) if can_ask(place) else None
    return by_agent.get(id) if isinstance(by_agent, Mapping) else by_agent


def _ids_by_name(env: Any) -> dict[str, Any]:
    """Return the declared agents, by their names as text, in alphabetical order."""
    declared = list(getattr(env, "possible_agents", ()))
    ids = {str(id): id for id in sorted(declared, key=str)}
    if not ids or len(ids) < len(declared):
        raise InputError(
            f"possible_agents must list each agent that can appear once, got {declared!s:.200}"
        )
    return ids


def _checked(space: gymnasium.Space) -> gymnasium.Space:
    check_space("each agent's space", space)
    return convert_space(space)


def _state_space(env: Any) -> gymnasium.Space | None:
    """Return the space of ``env.state()``, or None if the environment has no such method."""
    # PettingZoo's own only says that there is none, and fails at that if metadata is lacking.
    is_inherited = module_of(getattr(type(core_of(env)), "state", None)) == "pettingzoo.utils.env"
    if not has_method(env, "state") or (is_inherited and not hasattr(core_of(env), "metadata")):
        return None
    env.reset(seed=0, options=None)
    try:
        state = env.state()
    except NotImplementedError:
        return None
    except TypeError:
        # PettingZoo's wrappers call state() even on a game that keeps data under that name.
        game = core_of(env)
        if hasattr(game, "state") and not callable(game.state):
            return None
        raise
    if hasattr(env, "state_space"):
        return _checked(env.state_space)
    if isinstance(state, Mapping):
        raise InputError("state() gives a dict, so declare its space as env.state_space")
    return spaces.Box(-np.inf, np.inf, np.shape(state))
