"""QMIX's targets, worked by hand, and the ready mixer's bounds."""

import numpy as np
import paddle
import pytest
from gymnasium import spaces

from parl_algos import Model
from parl_algos.algorithms import TeamQMIX
from parl_algos.data import Experience
from parl_algos.env import make_env
from parl_algos.models import TeamQNetwork
from tests.teams.toys import RelayWithState


class ObservedValue(Model):
    """One agent with one action, whose value is its observation."""

    def __init__(self):
        super().__init__()
        one = paddle.nn.initializer.Constant(1)
        self.scale = self.create_parameter([1], default_initializer=one)

    def inputs(self, obs):
        return obs["only"].reshape([-1, 1, 1])

    def init_hidden(self):
        return paddle.zeros([1, 1])

    def forward(self, obs, hidden_state):
        return self.scale * obs, hidden_state


class NoMixer(Model):
    n_agents = 1

    def forward(self, agent_qs, states):
        return agent_qs


# The first episode is cut off after three steps. The second terminates after two, and is padded.
@pytest.mark.parametrize(
    ("td_lambda", "targets"),
    [(0.0, [2, 4, 7, 7, 6]), (0.5, [2.6875, 4.75, 7, 6.5, 6]), (1.0, [3.75, 5.5, 7, 6, 6])],
)
def test_targets_are_lambda_returns_that_end_with_the_episode(td_lambda, targets):
    model = Model()
    model.agent_model, model.qmixer_model = ObservedValue(), NoMixer()
    actions = spaces.Dict(only=spaces.Discrete(1))
    algorithm = TeamQMIX(model, actions, td_lambda=td_lambda, gamma=0.5)
    ones = paddle.ones([6, 1])
    extras = dict.fromkeys(["global_state", "next_global_state", "present", "next_present"], ones)
    batch = Experience(
        obs={"only": paddle.to_tensor([1.0, 2, 4, 3, 8, 8])},
        action={"only": paddle.zeros([6], "int64")},
        reward=paddle.to_tensor([1.0, 2, 3, 3, 6, 6]),
        discount=paddle.to_tensor([1.0, 1, 1, 1, 0, 0]),
        next_obs={"only": paddle.to_tensor([2.0, 4, 8, 8, 9, 9])},
        last=None,
        extras={
            **extras,
            "next_action_mask": ones,
            "is_step": paddle.to_tensor([[1.0, 1, 1], [1, 1, 0]]),
        },
    )
    errors = np.array(targets) - [1, 2, 4, 3, 8]
    losses = algorithm.update(batch).losses
    assert losses["loss"].item() == pytest.approx(np.mean(errors**2))
    assert losses["td_error"].item() == pytest.approx(errors.mean())


def test_the_teams_value_does_not_grow_with_the_state():
    env = make_env(RelayWithState)
    mixer = TeamQNetwork(env.single_observation_space, env.single_action_space, seed=0).qmixer_model
    far, farther = (mixer(paddle.ones([1, 1, 3]), paddle.full([1, 2], x)) for x in (1e3, 1e6))
    assert farther.item() == pytest.approx(far.item(), abs=0.01)
