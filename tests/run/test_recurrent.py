"""Every kind of algorithm can be given a memory."""

import functools
import sys

import gymnasium
import numpy as np
import paddle
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import parl_algos
from parl_algos.agents import ReplayAgent
from parl_algos.algorithms import ReplayAlgorithm, Update
from parl_algos.collect import Collector
from parl_algos.env import make_env
from parl_algos.errors import InputError
from parl_algos.models import QNetwork, RecurrentNetwork
from parl_algos.run import export
from tests.tasks import Crash, Cue, assert_same_state, crash_at, train


class SteeredCue(gymnasium.ActionWrapper):
    def __init__(self):
        super().__init__(Cue())
        self.action_space = spaces.Box(-1, 1, (1,))

    def action(self, action):
        return int(action[0] > 0)


class TeamCue:
    """Each agent plays a ``Cue`` of its own."""

    possible_agents = ("left", "right")

    def observation_space(self, agent):
        return Cue.observation_space

    def action_space(self, agent):
        return Cue.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.games = {name: Cue() for name in self.agents}
        return {name: self.games[name].reset(seed=seed + len(name))[0] for name in self.agents}, {}

    def step(self, actions):
        results = [self.games[name].step(action) for name, action in actions.items()]
        self.agents = [] if results[0][2] else self.agents
        return [dict(zip(actions, field, strict=True)) for field in zip(*results, strict=True)]


TASKS = {"dqn": Cue, "sac": SteeredCue, "td3": SteeredCue, "mappo": TeamCue}
STEPS = {"dqn": 4000, "sac": 1500, "td3": 1500, "mappo": 10_000}


@pytest.mark.slow
@pytest.mark.parametrize("algo", TASKS)
def test_it_learns_what_it_must_remember_and_guesses_without_a_memory(tmp_path, algo):
    scores = []
    for recurrent in (True, False):
        folder = tmp_path / str(recurrent)
        agent = train(algo, TASKS[algo], folder, steps=STEPS[algo], recurrent=recurrent)
        scores.append(parl_algos.evaluate(agent, TASKS[algo], 200)["mean_return"])
    assert scores[0] > 0.9
    assert scores[1] == pytest.approx(0.5, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "algo", [*TASKS, *(pytest.param(each, marks=pytest.mark.slow) for each in ("ddpg", "oac"))]
)
def test_it_resumes_bit_for_bit_and_exports(tmp_path, algo):
    settings = {"rollout_steps": 4, "epochs": 1, "sequence_length": 2}
    if algo != "mappo":
        settings = {"updates_per_step": 0.25, "n_step": 2, "priority_exponent": 0.5, "burn_in": 2}
    settings |= {"recurrent": True, "lstm_size": 3, "hidden_sizes": 4, "batch_size": 8}
    run = functools.partial(
        train, algo, TASKS.get(algo, SteeredCue), steps=48, num_envs=2, checkpoint_every=16
    )
    agent = run(run_dir=tmp_path / "a", **settings)
    with pytest.raises(Crash):
        run(run_dir=tmp_path / "b", callbacks=[crash_at(32)], **settings)
    assert_same_state(run(run_dir=tmp_path / "b", resume=True).state_dict(), agent.state_dict())

    rng = np.random.default_rng(0)
    obs = rng.uniform(-1, 1, (3, 2)).astype(np.float32)
    state = rng.normal(size=(3, agent.state_size)).astype(np.float32)
    inputs = {"obs": obs, "state": state}
    if algo == "mappo":
        inputs = {"obs.left": obs, "obs.right": -obs, "state": state}
        obs = {"left": obs, "right": -obs}
    export(agent, tmp_path / "policy.safetensors")
    action, next_state = parl_algos.load(tmp_path / "policy.safetensors").predict(obs, state)
    assert_allclose(next_state, agent.predict(obs, state)[1])
    if algo in TASKS and sys.version_info < (3, 13):
        import onnxruntime

        export(agent, tmp_path / "policy.onnx")
        outputs = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, inputs)
        assert_allclose(outputs[0], action["left"] if algo == "mappo" else action, atol=1e-5)
        assert_allclose(outputs[-1], next_state, atol=1e-5)


class Numbered(gymnasium.Env):
    """Shows a fresh number at each step. Episodes have from one to nine steps."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(1, 10)
        self.seen = []
        return self.show(), {}

    def show(self):
        self.seen = [*self.seen, self.np_random.random(1, np.float32)]
        self.pasts[self.seen[-1].item()] = self.seen
        return self.seen[-1]

    def step(self, action):
        self.left -= 1
        return self.show(), 0.0, False, not self.left, {}


@pytest.mark.parametrize(("burn_in", "n_step"), [(0, 1), (3, 3)])
def test_replayed_features_are_those_of_playing_the_episode(burn_in, n_step):
    class Noting(ReplayAlgorithm):
        def predict(self, features):
            return features[:, :2]

        def update(self, batch):
            features.extend([*self.model(batch.obs).numpy(), *self.model(batch.next_obs).numpy()])
            return Update({})

    features, Numbered.pasts = [], {}
    model = RecurrentNetwork(Numbered.observation_space, lambda _: paddle.nn.Identity(), 2, seed=0)
    options = {"sequence_length": 4, "burn_in": burn_in, "n_step": n_step, "batch_size": 8}
    both = Numbered.observation_space, Numbered.action_space
    agent = ReplayAgent(Noting(model), *both, warmup_steps=10, updates_per_step=0.25, **options)
    agent.create_memory(30, num_writers=2, seed=0)
    collector = Collector(make_env(Numbered, 2, seed=0), agent)
    for _ in range(40):
        collector.advance(0)
    assert len(features) > 150
    for found in features:  # The last feature is the observation itself.
        state = paddle.zeros([1, 4])
        for obs in Numbered.pasts[found[-1].item()]:
            expected, state = model.remember(paddle.to_tensor(obs[None]), state)
        assert_allclose(found, expected[0], atol=1e-6)


@pytest.mark.parametrize(
    ("algo", "settings", "message"),
    [
        ("td7", {"recurrent": True}, "takes no LSTM.*It is for ppo, .*dqn, .*sac"),
        ("sac", {"recurrent": True, "her_goals": 4}, "the rows of her_goals have none"),
        ("td3", {"recurrent": True, "dataset": "data.npz"}, "the rows of dataset have none"),
        ("td3", {"burn_in": 4}, "is for a recurrent network"),
        ("td3", {"recurrent": True, "sequence_length": 9, "batch_size": 8}, "would be cut to"),
    ],
)
def test_what_cannot_have_a_memory_is_refused_before_a_folder_is_made(
    tmp_path, algo, settings, message
):
    with pytest.raises(InputError, match=message):
        train(algo, SteeredCue, tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_the_runs_seed_decides_a_network_that_is_made_of_built_in_classes(tmp_path):
    def network(observation_space, action_space):
        return RecurrentNetwork(observation_space, lambda box: QNetwork(box, action_space, (2,)), 2)

    first, again, other = (
        train("dqn", Cue, tmp_path / str(i), model=network, steps=4, seed=seed).get_weights()
        for i, seed in enumerate([0, 0, 1])
    )
    assert_same_state(first, again)
    assert not np.allclose(first["cell.weight_ih"], other["cell.weight_ih"])
