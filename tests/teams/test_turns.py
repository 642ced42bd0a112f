"""An agent's transition runs to its next turn or its ending, however it is away meanwhile."""

from dataclasses import dataclass

import numpy as np
import paddle
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import parl_algos
from parl_algos.agents import ReplayAgent, RolloutAgent
from parl_algos.algorithms import ReplayAlgorithm, RolloutAlgorithm, Update
from parl_algos.collect import Collector
from parl_algos.core import Adam
from parl_algos.env import make_env
from parl_algos.ops import mean_squared_error
from parl_algos.run import TeamRolloutRecipe
from tests.tasks import train
from tests.teams.toys import Relay, RelayWithState

NAMES = ("a", "b", "keeper")
GAMMA = 0.5


class Comings:
    """Agents come and go at random, in every way, and are paid at every step. ``keeper`` stays.

    An observation is the number of steps that the environment has taken, which names the turn.
    ``log`` has, for each agent, its ``[turn, reward until its next, what followed]``.
    """

    possible_agents = NAMES

    def __init__(self, seed):
        self.rng, self.clock = np.random.default_rng(seed), 0
        self.log = {name: [] for name in NAMES}

    def observation_space(self, agent):
        return spaces.Box(0, 1e6, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.clock += 1
        self.agents, self.latest, self.left = ["a", "keeper"], {}, {}
        return self.observe(), {}

    def observe(self):
        return {name: np.float32([self.clock]) for name in NAMES}

    def step(self, actions):
        for name in actions:
            self.latest[name] = [self.clock, 0.0, None]
            self.log[name].append(self.latest[name])
        self.clock += 1
        rewards = {name: float(self.rng.integers(4)) for name in NAMES}
        for name, turn in self.latest.items():
            turn[1] += rewards[name]
        ending = self.rng.choice(["terminated", "truncated", None], p=[0.05, 0.05, 0.9])
        for name in actions:
            how = self.rng.choice(["terminated", "truncated", "dropped"])
            if ending or (name != "keeper" and self.rng.random() < 0.3):
                self.left[name] = ending or how, self.clock
        flags = [
            {name: self.left.get(name, [""])[0] == how for name in actions}
            for how in ("terminated", "truncated")
        ]
        joining = [name for name in NAMES if name not in actions and self.rng.random() < 0.3]
        self.agents = [] if ending else [*(set(actions) - set(self.left)), *joining]
        for name in self.latest if ending else set(self.agents) & set(self.latest):
            how, final_obs = self.left.pop(name, (None, None))
            if how == "terminated" or (how, ending) == ("dropped", "terminated"):
                self.latest[name][2] = "terminal", 0
            else:
                self.latest[name][2] = ("cut", final_obs) if ending else ("next", self.clock)
        return self.observe(), rewards, *flags, {}


def n_step(turns, n):
    """Return the first turn's reward, discount and successor, or None if they are not known yet."""
    reward = 0
    for i, (_, pay, after) in enumerate(turns[:n]):
        if after is None:
            return None
        reward += GAMMA**i * pay
        if after[0] == "terminal":
            return reward, 0, None
        if after[0] == "cut" or i in (n - 1, len(turns) - 1):
            return reward, GAMMA**i, after[1]


class Clock(paddle.nn.Layer):
    """A uniform policy. An agent's value is its observation."""

    def __init__(self):
        super().__init__()
        self.logits = self.create_parameter([6], is_bias=True)

    def policy(self, obs):
        return 0 * obs["a"] + self.logits

    def value(self, obs, state):
        return paddle.concat([obs[name] for name in NAMES], axis=1)


class Noting(RolloutAlgorithm):
    model_methods = ()

    def update(self, batch):
        self.turns += zip(batch.value.tolist(), batch.returns.tolist(), strict=True)
        assert_allclose(batch.log_prob, np.log(0.5), rtol=1e-6)
        return Update({})


def play(seed, agent_class, algorithm, steps, **options):
    game = Comings(seed)
    env = make_env(lambda: game)
    game.log = {name: [] for name in NAMES}
    agent = agent_class(algorithm, env.single_observation_space, env.single_action_space, **options)
    if agent_class is ReplayAgent:
        agent.create_memory(1000, seed=0)
    collector = Collector(env, agent)
    while collector.steps < steps:
        collector.advance(0)
        if agent_class is RolloutAgent:  # The turns that wait survive a checkpoint.
            agent.load_state_dict(agent.state_dict())
    return agent, game.log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "rollout_steps", "gae_lambda"), [(0, 1, 0), (1, 4, 0), (2, 7, 0), (3, 200, 1)]
)
def test_a_rollout_learns_each_turn_once_with_all_its_rewards(seed, rollout_steps, gae_lambda):
    algorithm = Noting(Clock())
    algorithm.turns = []
    options = {"rollout_steps": rollout_steps, "gamma": GAMMA, "gae_lambda": gae_lambda}
    _, log = play(seed, RolloutAgent, algorithm, 200, **options)
    expected = []
    for turns in log.values():
        whole = [turn for turn in turns if turn[2] is not None]
        for i, (turn, *_) in enumerate(whole):
            reward, discount, successor = n_step(whole[i:], 999 if gae_lambda else 1)
            expected.append((turn, reward + GAMMA * discount * (successor or 0)))
    assert_allclose(sorted(algorithm.turns), sorted(expected), atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("n", [1, 3])
def test_the_memory_gives_each_agent_its_own_transition(seed, n):
    algorithm = ReplayAlgorithm(Clock(), GAMMA)
    agent, log = play(seed, ReplayAgent, algorithm, 200, warmup_steps=999)
    rows = agent.memory.sample(4000, n, GAMMA)
    for i, name in enumerate(NAMES):
        found = {}
        for row in np.flatnonzero(rows.extras["learns"][:, i]):
            reward, discount = (rows.extras[key][row, i] for key in ("rewards", "discounts"))
            successor = rows.next_obs[name][row, 0] if discount else None
            found[rows.obs[name][row, 0]] = reward, discount, successor
        turns = log[name]
        expected = {turn: n_step(turns[j:], n) for j, (turn, *_) in enumerate(turns)}
        assert found == {turn: known for turn, known in expected.items() if known}


class Scouting:
    """The scout reads ``base`` or one more, names which, and leaves. It is paid after ``delay``."""

    possible_agents = ("scout", "partner")

    def __init__(self, delay=1, base=0):
        self.delay, self.base = delay, base

    def observation_space(self, agent):
        return spaces.Box(0, 2000, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.possible_agents), 0
        self.bit = np.random.default_rng(seed).integers(2)
        return self.observe(), {}

    def observe(self):
        return {"scout": np.float32([self.base + self.bit]), "partner": np.float32([self.steps])}

    def step(self, actions):
        rewards = dict.fromkeys(self.possible_agents, 0.0)
        if "scout" in actions:
            self.was_right = actions["scout"] == self.bit
            rewards["scout"] = 0.1 * (not self.was_right)  # What is paid at once misleads.
        if self.steps == self.delay:
            rewards["scout"] += float(self.was_right)
        self.steps += 1
        self.agents = [] if self.steps == 3 else ["partner"]
        terminations = {name: name not in self.agents for name in actions}
        obs = {**self.observe(), "common": "a key that is no agent's"}
        return obs, rewards, terminations, dict.fromkeys(actions, False), {}


QUICK = {
    "mappo": {"steps": 1500, "num_envs": 8, "rollout_steps": 8, "epochs": 3, "lr": 0.01},
    "maddpg": {"steps": 1000, "batch_size": 64, "updates_per_step": 0.25},
    "qmix": {"steps": 1500, "updates_per_step": 0.1, "lr": 0.01, "target_every": 10},
}


def scout_is_right(agent, base):
    obs = {"scout": np.float32([[base], [base + 1]])}
    actions = agent.predict(obs)
    return (actions[0] if agent.state_size else actions)["scout"].tolist() == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("algo", QUICK)
@pytest.mark.parametrize("task", [{"delay": 1, "base": 0}, {"delay": 0, "base": 1000}], ids=str)
def test_a_scout_that_leaves_is_credited_and_reads_its_own_units(tmp_path, algo, task):
    agent = train(algo, Scouting, tmp_path, env_kwargs=task, **QUICK[algo])
    assert scout_is_right(agent, task["base"])
    state = agent.state_dict()
    for statistics in (state["observations"], state["global_states"]):
        assert statistics["obs.scout"]["mean"] == pytest.approx(task["base"] + 0.5, abs=0.1)


def test_maddpg_learns_with_priorities_and_n_step_returns(tmp_path):
    settings = {**QUICK["maddpg"], "n_step": 2, "priority_exponent": 0.6}
    agent = train("maddpg", Scouting, tmp_path, **settings)
    assert scout_is_right(agent, 0)
    assert agent.memory.sample(64).extras["weight"].min() < 0.9


class TeamGradient(RolloutAlgorithm):
    """A policy gradient that is written as for one agent."""

    def __init__(self, model):
        super().__init__(model)
        self.optimizer = Adam(model.parameters(), 0.02)

    def update(self, batch):
        distribution, value = batch.evaluate(self.model)
        loss = -(distribution.log_prob(batch.action) * batch.advantage).mean()
        self.optimizer.minimize(loss + mean_squared_error(value, batch.returns))
        return Update({"loss": loss})


@dataclass(frozen=True, kw_only=True)
class TeamGradientRecipe(TeamRolloutRecipe):
    def build_algorithm(self, model, rng):
        return TeamGradient(model)


def test_a_team_algorithm_of_ones_own_needs_only_public_names(tmp_path):
    train(TeamGradientRecipe, Scouting, tmp_path, steps=2000, rollout_steps=6, hidden_sizes=16)
    assert scout_is_right(parl_algos.load(tmp_path), 0)


def test_a_terminated_game_is_asked_for_no_state(tmp_path):
    class TornDown(Scouting):
        def state(self):
            return np.float32([[0, 1, 2][self.steps]])

    agent = train("mappo", TornDown, tmp_path, steps=12, num_envs=1, rollout_steps=12)
    assert agent.state_dict()["global_states"]["obs"]["mean"] == 1


@pytest.mark.parametrize("env", ["mpe/simple_push-v3", "pettingzoo.sisl.multiwalker_v10"])
def test_pettingzoos_own_environments_train(tmp_path, env):
    pytest.importorskip("mpe2")
    train("mappo", env, tmp_path, steps=150, num_envs=1, rollout_steps=150, epochs=1)
    assert len((tmp_path / "metrics.csv").read_text().splitlines()) > 1


def test_init_from_carries_over_all_that_shapes_the_network(tmp_path):
    shape = {"recurrent": True, "lstm_size": 3, "hidden_sizes": 5, "central_critic": True}
    short = {"num_envs": 1, "rollout_steps": 10, "steps": 10}
    first = train("mappo", RelayWithState, tmp_path / "a", **shape, **short).state_dict()
    second = train("mappo", RelayWithState, tmp_path / "b", init_from=tmp_path / "a", **short)
    assert second.state_size == 18
    state = second.state_dict()
    assert (
        state["global_states"]["obs"]["count"] == 2 * first["global_states"]["obs"]["count"] == 20
    )


def test_a_team_without_masks_stores_none(tmp_path):
    agent = train("maddpg", Relay, tmp_path, steps=16, env_kwargs={"masked": False})
    assert sorted(agent.memory.extras) == ["next_present", "present", "rewards", "terminated"]
