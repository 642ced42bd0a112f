"""MADDPG and QMIX make the same 20 updates as PARL's."""

import copy

import numpy as np
import paddle
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose
from paddle import nn

from parl_algos import Agent, algorithms
from parl_algos.env.multiagent_env import MAenv
from tests.compat.test_oracle import tensors

BATCH, STEPS, AGENTS, OBS, ACT = 8, 5, 2, 4, 3


def assert_same_weights(ours, theirs, start):
    for key, found in ours.get_weights().items():
        assert_allclose(found, theirs.get_weights()[key], atol=5e-5, err_msg=key)
        assert np.abs(found - start[key]).max() > 5e-4, f"{key} hardly moved"


@pytest.mark.parametrize("continuous", [False, True])
def test_maddpg(parl, networks, monkeypatch, continuous):
    class Model(networks.OneCritic):
        def __init__(self):
            super().__init__(AGENTS * OBS, AGENTS * ACT)
            self.actor = networks.mlp(OBS, ACT * (1 + continuous))

        def policy(self, obs):
            return self.actor(obs).chunk(2, axis=1) if continuous else self.actor(obs)

        def value(self, obs_n, act_n):
            return self.critic(paddle.concat(obs_n, 1), paddle.concat(act_n, 1)).squeeze(1)

    paddle.seed(0)
    model, space = Model(), spaces.Box(-1, 1, (ACT,)) if continuous else spaces.Discrete(ACT)
    start, arguments = model.get_weights(), (1, [space] * AGENTS, 0.9, 0.1, 3e-3, 1e-2)
    theirs = parl.algorithms.MADDPG(copy.deepcopy(model), *arguments)
    ours, noise = algorithms.MADDPG(model, *arguments, seed=1), np.random.default_rng(1)

    def uniform(shape, min, max):
        return tensors(noise.uniform(min, max, shape.tolist()))[0]

    def normal(shape):
        return paddle.to_tensor(noise.standard_normal(shape.tolist(), np.float32))

    monkeypatch.setattr(paddle, "uniform", uniform)
    monkeypatch.setattr(paddle, "normal", normal)
    rng = np.random.default_rng(0)
    for _ in range(20):
        obs_n = tensors(*rng.normal(size=(AGENTS, BATCH, OBS)))
        act_n, (target,) = (
            tensors(*rng.random((AGENTS, BATCH, ACT))),
            tensors(rng.normal(0, 3, BATCH)),
        )
        results = [
            [
                side.learn(obs_n, act_n, target),
                side.sample(obs_n[0], use_target_model=True),
                side.predict(obs_n[0]),
                side.Q(obs_n, act_n, use_target_model=True),
            ]
            for side in (ours, theirs)
        ]
        for found, expected in zip(*results, strict=True):
            assert_allclose(found, expected, 1e-4, 1e-5)
    assert_same_weights(ours.model, theirs.model, start)
    assert_same_weights(ours.target_model, theirs.target_model, start)


@pytest.fixture
def qmix_networks(parl):
    class Recurrent(parl.Model):
        def __init__(self):
            super().__init__()
            self.cell, self.head = nn.GRUCell(OBS, 6), nn.Linear(6, ACT)

        def init_hidden(self):
            return paddle.zeros([1, 6])

        def forward(self, obs, hidden):
            hidden = self.cell(obs, hidden.reshape([-1, 6]))[1]
            return self.head(hidden), hidden

    class Mixer(parl.Model):
        n_agents = AGENTS

        def __init__(self):
            super().__init__()
            self.weights = nn.Linear(OBS, AGENTS)

        def forward(self, qs, states):
            return (qs * self.weights(states).abs()).sum(2, keepdim=True)

    paddle.seed(0)
    return Recurrent(), Mixer()


def episodes(rng):
    """Cut by time limits, which PARL's mask keeps."""
    filled = (np.arange(STEPS) >= rng.integers(1, STEPS, (BATCH, 1)))[..., None].astype(float)
    legal = rng.random((BATCH, STEPS, AGENTS, ACT)) + np.eye(ACT)[0] > 0.4
    return tensors(
        rng.normal(size=(BATCH, STEPS, OBS)),
        rng.integers(ACT, size=(BATCH, STEPS, AGENTS)),
        rng.normal(size=(BATCH, STEPS, 1)),
        filled,
        rng.normal(size=(BATCH, STEPS, AGENTS, OBS)),
        legal.astype(float),
        filled,
    )


@pytest.mark.parametrize(("double_q", "clip"), [(True, 0.3), (False, None)])
def test_qmix(parl, qmix_networks, double_q, clip):
    starts = [network.get_weights() for network in qmix_networks]
    theirs = parl.algorithms.QMIX(*copy.deepcopy(qmix_networks), double_q, 0.9, 3e-3, clip)
    ours = algorithms.QMIX(*qmix_networks, double_q, 0.9, 3e-3, clip)
    rng = np.random.default_rng(0)
    for update in range(20):
        batch = episodes(rng)
        assert_allclose(ours.learn(*batch), theirs.learn(*batch), 1e-4, 1e-5)
        if update == 8:
            ours.sync_target(), theirs.sync_target()
    for name, start in zip(("agent_model", "qmixer_model"), starts, strict=True):
        for part in (name, f"target_{name}"):
            assert_same_weights(getattr(ours, part), getattr(theirs, part), start)


def test_qmix_learns_from_the_terminal_step_and_can_be_saved(qmix_networks, tmp_path):
    state, action, reward, _, obs, legal, _ = episodes(np.random.default_rng(0))
    is_second = paddle.ones_like(reward) * (paddle.arange(STEPS) == 1).astype("float32")[:, None]
    filled = paddle.ones_like(reward) * (paddle.arange(STEPS) > 1).astype("float32")[:, None]
    agent = Agent(algorithms.QMIX(*qmix_networks))
    agent.save(tmp_path / "agent")
    td_errors = []
    for final_reward in (0, 1000):
        agent.restore(tmp_path / "agent")
        batch = state, action, final_reward * is_second, is_second, obs, legal, filled
        td_errors.append(agent.alg.learn(*batch)[1])
    assert td_errors[1] - td_errors[0] == pytest.approx(1000 / 2)


@pytest.mark.parametrize("continuous", [False, True])
def test_maenv_deals_in_lists(continuous):
    pytest.importorskip("mpe2")
    env = MAenv("simple_speaker_listener", continuous)
    assert (env.n, env.obs_shape_n, env.act_shape_n) == (2, [3, 11], [3, 5])
    assert [len(obs) for obs in env.reset(seed=0)] == [3, 11]
    for step in range(25):
        obs, rewards, done, _ = env.step([[-1, 1, -1], [-1] * 5])
        assert done == [step == 24] * 2
    assert obs[1][-3:].tolist() == [0, 1, 0]  # What the speaker said.
    assert rewards[0] == rewards[1] < 0
