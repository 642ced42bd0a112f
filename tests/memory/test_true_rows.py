"""Relabelled rows, against the environment stepped again under their goal."""

import copy
import json
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import ClipReward, PassiveEnvChecker, TransformObservation, TransformReward

from parl_algos.data import spec_from_space
from parl_algos.errors import InputError
from parl_algos.memory import Hindsight, ReplayMemory
from tests.tasks import train

SMALL = {"her_goals": 4, "warmup_steps": 40, "hidden_sizes": 4, "batch_size": 32}
SEED, TIME = 0, 1


class Walk(gymnasium.Env):
    """Walk to a goal. The observation is the episode's seed and the time, so a row names itself.

    One step in twenty is a mishap, which the seed decides.
    """

    place = spaces.Box(-99, 99, (1,))
    observation_space = spaces.Dict(
        observation=spaces.Box(0, 1e6, (2,)), achieved_goal=place, desired_goal=place
    )
    action_space = spaces.Discrete(2)
    goals = (-3, -2, -1, 1, 2, 3, 4, 5)
    penalty = 0
    goal_ends = mishap_ends = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode = (options or {}).get("episode", self.np_random.integers(10**6))
        self.luck = np.random.default_rng(self.episode)
        self.position = self.time = 0
        self.aim_at(self.luck.choice(self.goals))
        return self.observe(), {}

    def aim_at(self, place):
        self.goal = np.float32([place])

    def step(self, action):
        self.position += 2 * int(action) - 1
        self.time += 1
        info = {"mishap": self.luck.random() < 0.05}
        obs = self.observe()
        achieved, desired = obs["achieved_goal"], obs["desired_goal"]
        reward = self.pay(float(self.compute_reward(achieved, desired, info)), info["mishap"])
        is_there = bool(achieved[0] == desired[0])
        terminated = (self.goal_ends and is_there) or (self.mishap_ends and info["mishap"])
        return obs, reward, terminated, self.time == 12, info

    def pay(self, for_goal, mishap):
        return for_goal - self.penalty * mishap

    def compute_reward(self, achieved, desired, info):
        return (abs(achieved - desired)[..., 0] < 0.5) - 1.0

    def observe(self):
        return {
            "observation": np.float32([self.episode, self.time]),
            "achieved_goal": np.float32([self.position]),
            "desired_goal": np.float32(self.goal),
        }


def walk(*wrappers, **attributes):
    """Return a factory of a variant of ``Walk``."""
    kind = type("Variant", (Walk,), attributes)

    def make():
        env = kind()
        for wrapper in wrappers:
            env = wrapper(env)
        return env

    return make


def paying(function):
    return lambda env: TransformReward(env, function)


def showing(**functions):
    def change(obs):
        return {**obs, **{key: np.float32(function(obs)) for key, function in functions.items()}}

    return lambda env: TransformObservation(env, change, env.observation_space)


def says_when_reached(self, achieved, desired, info):
    return (achieved == desired)[..., 0]


def dense(self, achieved, desired, info):
    return -abs(achieved - desired)[..., 0]


def reads_mishap(self, achieved, desired, info):
    return Walk.compute_reward(self, achieved, desired, info) - 10 * info.get("mishap", 0)


def mishap_is_all(self, achieved, desired, info):
    return -10 if info.get("mishap") else Walk.compute_reward(self, achieved, desired, info)


class Tiring(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, 3 * reward - 0.25 * action, *rest


class Undying(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, _, truncated, info = self.env.step(action)
        return obs, reward, False, truncated, info


# The goal is kept in another form than it is shown, so that nobody else can set it.
HIDDEN = {
    "aim_at": lambda self, place: setattr(self, "label", str(place)),
    "goal": property(lambda self: [float(self.label)]),
}
ENDS = {"goal_ends": True, "mishap_ends": True, "penalty": 10}
TRUE = {
    "penalty": walk(penalty=10),
    "penalty as large as a miss": walk(penalty=1),
    "penalty from info": walk(compute_reward=reads_mishap),
    "crash in the place of the reward": walk(pay=lambda _, reward, bad: -10 if bad else reward),
    "bonus in step": walk(pay=lambda _, reward, bad: 100 * (reward == 0) + reward - 10 * bad),
    "shift": walk(paying(lambda reward: reward + 1), penalty=10),
    "scale": walk(paying(lambda reward: 0.1 * reward), penalty=10),
    "scale of a goal never reached": walk(paying(lambda reward: 5 * reward + 5), goals=[50]),
    "scale of a dense reward": walk(paying(lambda r: 7 * r), compute_reward=dense, penalty=10),
    "plain wrapper": walk(Tiring, penalty=10),
    "endings": walk(**ENDS, compute_terminated=says_when_reached),
    "endings without the method": walk(**ENDS),
    "ending never seen": walk(**ENDS, goals=[50]),
    "crashes alone": walk(mishap_ends=True),
    "crashes and a dense reward": walk(mishap_ends=True, compute_reward=dense),
    "wrapper drops endings": walk(Undying, **ENDS, compute_terminated=says_when_reached),
    "Gymnasium's own wrappers": walk(PassiveEnvChecker, paying(lambda r: 2 * r), **ENDS),
    "hidden goal": walk(Tiring, **HIDDEN, **ENDS),
    "hidden goal never reached": walk(paying(lambda reward: 2 * reward), **HIDDEN, goals=[50]),
}


def filled(env, episodes=25, **options):
    """Return a memory of random play, and the actions of each episode."""
    memory = ReplayMemory(1000, spec_from_space(env.observation_space), 0, seed=0, **options)
    rng, actions = np.random.default_rng(0), {}
    for episode in range(episodes):
        obs, _ = env.reset(options={"episode": episode})
        is_over = False
        while not is_over:
            action = int(rng.integers(2))
            actions.setdefault(episode, []).append(action)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            memory.append(obs, action, reward, next_obs, terminated, truncated)
            obs, is_over = next_obs, terminated or truncated
    return memory, actions


def true_row(env, actions, episode, time, goal, n_step, gamma):
    """Play up to the row, aim at its goal, and return the reward, discount and time that follow."""
    env.reset(options={"episode": episode})
    for action in actions[episode][:time]:
        env.step(action)
    env.unwrapped.aim_at(goal)
    total = 0
    for count, action in enumerate(actions[episode][time : time + n_step]):
        _, reward, terminated, _, _ = env.step(action)
        total += gamma**count * reward
        if terminated:
            break
    return total, 0 if terminated else gamma**count, time + count + 1


@pytest.mark.parametrize("name", TRUE)
def test_a_relabelled_row_is_what_the_task_gives_under_that_goal(name):
    env, oracle = TRUE[name](), TRUE[name]()
    hindsight = Hindsight(env)
    for n_step, exponent in [(1, 0), (3, 0.6)]:
        memory, actions = filled(env, priority_exponent=exponent)
        batch = memory.sample(200, n_step, 0.5, hindsight=hindsight)
        rows = zip(batch.obs["observation"].astype(int), batch.obs["desired_goal"], strict=True)
        true = [true_row(oracle, actions, *at, goal[0], n_step, 0.5) for at, goal in rows]
        found = [batch.reward, batch.discount, batch.next_obs["observation"][:, TIME]]
        np.testing.assert_allclose(np.transpose(found), true, atol=1e-5)


def test_a_step_that_paid_minus_eleven_pays_minus_ten_under_a_goal_that_it_reached():
    env = walk(penalty=10, goals=[50])()
    memory, _ = filled(env)
    batch = memory.sample(2000, hindsight=Hindsight(env))
    is_reached = (batch.next_obs["achieved_goal"] == batch.obs["desired_goal"])[:, 0]
    assert set(batch.reward[is_reached]) == {0, -10}
    assert set(batch.reward[~is_reached]) == {-1, -11}


def drifting(self, action):
    self.goal = self.goal + 0.25
    return Walk.step(self, action)


def with_the_way(obs):
    return [obs["observation"][SEED], 50 + (obs["desired_goal"] - obs["achieved_goal"])[0]]


def tenths(key):
    return lambda obs: obs[key] / 10


REFUSED = {
    "clip": (walk(lambda env: ClipReward(env, -1, 1), penalty=10), "more to the reward than"),
    "tanh": (walk(paying(np.tanh), compute_reward=dense), "more to the reward than"),
    "bonus on a dense reward": (
        walk(compute_reward=dense, pay=lambda _, reward, bad: reward + 5 * (reward == 0)),
        "under another goal, where compute_reward implies",
    ),
    "scale in step, of a hidden goal": (
        walk(**HIDDEN, pay=lambda _, reward, bad: 4 * reward),
        "rises by 4",
    ),
    "info decides": (walk(compute_reward=mishap_is_all), r"info\['mishap'\]"),
    "dense reward and an ending": (walk(**ENDS, compute_reward=dense), "Define compute_terminated"),
    "goals in other units": (
        walk(showing(achieved_goal=tenths("achieved_goal"), desired_goal=tenths("desired_goal"))),
        "compute_reward takes the unchanged ones",
    ),
    "one goal changed": (walk(showing(desired_goal=tenths("desired_goal"))), "desired_goal alone"),
    "the way to the goal": (walk(showing(observation=with_the_way)), "obs.observation depends"),
    "the way to a hidden goal": (
        walk(showing(observation=with_the_way), **HIDDEN),
        "obs.observation depends",
    ),
    "moving goal": (walk(step=drifting), "changes at most steps"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_task_whose_rows_would_be_false_is_refused_before_training(name, tmp_path):
    env, cause = REFUSED[name]
    with pytest.raises(InputError, match=f"cannot give true rows: .*{cause}.*leave out her_goals"):
        train("dqn", env, tmp_path, **SMALL)
    assert not list(tmp_path.iterdir())


def test_clipped_rewards_cannot_be_relabelled(tmp_path):
    with pytest.raises(InputError, match=r"her_goals=4 cannot relabel .* clip_rewards"):
        train("dqn", Walk, tmp_path, clip_rewards=True, **SMALL)


def redraws(self, achieved, desired, info):
    """Like a maze that goes on: it sets a new goal, and a harder one, once the goal is reached."""
    if (achieved == desired).all():
        self.goal = np.float32([np.random.randint(60, 90)])
        self.radius = 0.0
    return False


def within_radius(self, achieved, desired, info):
    return (abs(achieved - desired)[..., 0] < self.radius) - 1.0


REDRAWING = {"compute_terminated": redraws, "compute_reward": within_radius, "radius": 0.5}


def test_the_environment_that_hindsight_is_built_around_is_never_touched():
    env = walk(**REDRAWING, goals=[50])()
    env.radius = 0.5
    memory, _ = filled(env)
    np.random.seed(0)
    before = copy.deepcopy(vars(env))
    batch = memory.sample(200, hindsight=Hindsight(env))
    assert np.random.random() == np.random.RandomState(0).random()
    assert (env.goal, env.time, env.episode) == (50, before["time"], before["episode"])
    assert env.luck.random() == before["luck"].random()
    is_reached = (batch.next_obs["achieved_goal"] == batch.obs["desired_goal"])[:, 0]
    assert is_reached.sum() > 20 and batch.reward.tolist() == (is_reached - 1.0).tolist()


@pytest.mark.parametrize("is_one_object", [False, True])
def test_the_goal_of_the_training_copy_stays(tmp_path, is_one_object):
    make = walk(**REDRAWING, goals=[50])
    only = make()
    env = (lambda: only) if is_one_object else make
    agent = train("dqn", env, tmp_path, steps=70, num_envs=1, **SMALL)
    obs, _, _, next_obs, _ = agent.memory.sample_batch_by_index(range(70))
    assert (obs["desired_goal"] == 50).all()
    assert (next_obs["desired_goal"] == 50).all()


def test_an_environment_that_cannot_be_copied_is_given_as_a_function():
    make = walk(__init__=lambda self: setattr(self, "lock", threading.Lock()))
    with pytest.raises(InputError, match=r"cannot be copied .* Give a function"):
        Hindsight(make())
    assert Hindsight(make).rewards(np.float32([[1], [2]]), np.float32([[1], [1]])).tolist() == [
        0,
        -1,
    ]


def learnt_batches(tmp_path, env, **settings):
    """Return what the algorithm gets in a run's last update."""
    agent = train("dqn", env, tmp_path, steps=60, **SMALL, **settings)
    seen, update = [], agent.alg.update
    agent.alg.update = lambda batch: seen.append(batch) or update(batch)
    agent.replay()
    return seen[0]


def test_relabelled_goals_stay_distinct_beside_one_fixed_real_goal(tmp_path):
    batch = learnt_batches(tmp_path, walk(goals=[10]), normalize_obs=True)
    goals = np.unique(batch.obs["desired_goal"].numpy())
    assert len(goals) > 3 and np.diff(goals).min() > 0.1 and abs(goals).max() < 3


@pytest.mark.parametrize("shift", [0, 1])
def test_rewards_that_only_hindsight_varies_are_scaled_whatever_their_units(tmp_path, shift):
    def rewards(unit):
        env = walk(paying(lambda reward: unit * (reward + shift)), goals=[50])
        return learnt_batches(tmp_path / str(unit), env, normalize_reward=True).reward.numpy()

    small = rewards(2.0**-7)
    np.testing.assert_allclose(small, rewards(2.0**10), rtol=1e-2)
    assert 0.1 < np.ptp(small) < 20


def test_a_stored_run_from_before_the_checks_still_resumes(tmp_path, caplog):
    env, _ = REFUSED["clip"]
    train("dqn", env, tmp_path, steps=50, strict_rows=False, **SMALL)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["strict_rows"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert train("dqn", env, tmp_path, steps=60, resume=True).steps == 60
    assert caplog.text.count("cannot give true rows") == 2
