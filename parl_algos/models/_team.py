"""What the networks of several agents share."""

from collections.abc import Mapping

import numpy as np
import paddle
from gymnasium import Space
from paddle import Tensor

from parl_algos._base.types import Nest
from parl_algos._envs.team_spaces import AGENTS, global_state, is_team
from parl_algos._paddle.tensors import constant_like
from parl_algos.core import Model
from parl_algos.errors import InputError
from parl_algos.models.encoder import ObservationEncoder, image_parts_of


def agents_of(observation_space: Space) -> dict[str, Space]:
    """Return each agent's own observation space, from a team's."""
    if not is_team(observation_space):
        raise InputError(
            "observation_space must be a team's, as make_env gives it for a PettingZoo "
            f"environment, got {observation_space!s:.200}"
        )
    return dict(observation_space[AGENTS])  # type: ignore[index]


def encoder_of(space: Space, rng: np.random.Generator) -> ObservationEncoder:
    """Return an encoder that gives an image of any layout a CNN."""
    return ObservationEncoder(space, any_image_layout=True, seed=rng)


def groups_of(kinds: Mapping[str, object]) -> list[list[str]]:
    """Return the agents' names, with those of equal kinds together. Spaces cannot be hashed."""
    groups: list[list[str]] = []
    for name, kind in kinds.items():
        group = next((group for group in groups if kinds[group[0]] == kind), None)
        if group is None:
            groups.append([name])
        else:
            group.append(name)
    return groups


class TeamModel(Model):
    """Tells agents which inputs to pass as they are."""

    accepts_uint8 = True
    gives_log_std = True

    def __init__(self, observation_space: Space) -> None:
        super().__init__()
        self.agents = list(agents_of(observation_space))
        self.image_parts = image_parts_of(observation_space[AGENTS])  # type: ignore[index]
        self.state_image_parts = image_parts_of(global_state(observation_space))


class AgentCodes(Model):
    """Encodes some agents' observations, pads them to one width, and appends who each is.

    Agents of equal spaces share an encoder.
    """

    def __init__(self, spaces: Mapping[str, Space], rng: np.random.Generator) -> None:
        super().__init__()
        groups = groups_of(spaces)
        self.encoders = paddle.nn.LayerList([encoder_of(spaces[each[0]], rng) for each in groups])
        group_of = {name: i for i, group in enumerate(groups) for name in group}
        self._encoder_of = {name: group_of[name] for name in spaces}
        self._width = max(encoder.size for encoder in self.encoders)
        self.size = self._width + len(spaces)

    def forward(self, obs: Mapping[str, Nest]) -> Tensor:
        """Map the agents' observations ``[B, ...]``, by name, to ``[B, agents, size]``."""
        codes = []
        for position, (name, index) in enumerate(self._encoder_of.items()):
            encoder = self.encoders[index]
            code = encoder(obs[name])
            identity = np.arange(encoder.size, self.size) == self._width + position
            suffix = constant_like(identity[None].astype(np.float32), code)
            codes.append(paddle.concat([code, paddle.zeros_like(code[:, :1]) + suffix], axis=1))
        return paddle.stack(codes, axis=1)
