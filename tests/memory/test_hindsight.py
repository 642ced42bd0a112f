import collections

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal

import parl_algos
from examples.her_bit_flipping import BitFlipping
from parl_algos.data import spec_from_space
from parl_algos.errors import InputError
from parl_algos.memory import Hindsight, ReplayMemory
from tests.tasks import Reach, assert_same_state, train

FAR = 1e6


class Line(gymnasium.Env):
    """A row's position says which it is. A goal pays minus its distance, and ends when reached."""

    observation_space = spaces.Dict(
        {key: spaces.Box(0, FAR, (1,)) for key in ("observation", "achieved_goal", "desired_goal")}
    )

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(axis=-1)

    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) == 0)  # It takes no batch.


class Endless(Line):
    def compute_terminated(self, achieved, desired, info):
        raise NotImplementedError


def at(position):
    return {"observation": [position], "achieved_goal": [position], "desired_goal": [FAR]}


def new_memory(size, **options):
    return ReplayMemory(size, spec_from_space(Line.observation_space), 0, seed=0, **options)


def append(memory, position, truncated=False, writer=0):
    memory.append(at(position), 0, position + 1 - FAR, at(position + 1), False, truncated, writer)


@pytest.mark.parametrize("seed", range(6))
def test_goals_come_from_the_rest_of_the_rows_own_episode(seed, caplog):
    rng, writers, n_step = np.random.default_rng(seed), 1 + seed % 3, 1 + 2 * (seed % 2)
    memory = new_memory(17 * writers, num_writers=writers, priority_exponent=0.5 * (seed > 3))
    hindsight = Hindsight(Line(), goals=3)
    episodes = [[] for _ in range(writers)]
    episode_of, next_start = {}, 0
    for _ in range(150):
        for writer in rng.integers(writers, size=rng.integers(1, 4)).tolist():
            if not episodes[writer] or rng.random() < 0.05:  # A jump, too, ends an episode.
                episodes[writer], next_start = [next_start], next_start + 1000
            else:
                episodes[writer].append(episodes[writer][-1] + 1)
            position, ends = episodes[writer][-1], rng.random() < 0.1
            append(memory, position, ends, writer)
            episode_of[position] = episodes[writer]
            episodes[writer] = [] if ends else episodes[writer]
        if rng.random() < 0.05:
            memory.load_state_dict(memory.state_dict())

        batch = memory.sample(8, n_step, 0.5, hindsight=hindsight)
        assert_array_equal(batch.obs["desired_goal"], batch.next_obs["desired_goal"])
        assert batch.obs["desired_goal"][6:].tolist() == [[FAR]] * 2
        for row in range(6):
            start, goal = batch.obs["observation"][row, 0], batch.obs["desired_goal"][row, 0]
            assert start < goal <= episode_of[start][-1] + 1
            steps = int(min(n_step, goal - start))
            reward = sum(0.5**k * (start + k + 1 - goal) for k in range(steps))
            reached = start + steps == goal
            assert batch.next_obs["observation"][row, 0] == start + steps
            assert batch.reward[row] == reward
            assert batch.discount[row] == (0 if reached else 0.5 ** (steps - 1))
            assert batch.last[row] or not reached
    assert not caplog.text


def test_later_steps_are_drawn_evenly_and_the_memory_stays_as_it_was():
    memory = new_memory(10)
    for position in range(4):
        append(memory, position, truncated=position == 3)
    before = memory.sample_batch_by_index(range(4))
    batch = memory.sample(40_000, hindsight=Hindsight(Endless(), goals=4))
    goals = batch.obs["desired_goal"][batch.obs["observation"] == 1]
    shares = {goal: n / len(goals) for goal, n in collections.Counter(goals.tolist()).items()}
    assert shares == pytest.approx({2: 0.8 / 3, 3: 0.8 / 3, 4: 0.8 / 3, FAR: 0.2}, abs=0.015)
    assert batch.discount.all()  # This environment cannot say which rows would have ended.
    assert_same_state(memory.sample_batch_by_index(range(4)), before)


def test_the_wrappers_of_an_environment_that_cannot_be_played_are_asked():
    memory = new_memory(10)
    for position in range(2):
        memory.append(at(position), 0, 2 * (position + 1 - FAR), at(position + 1), False)
    doubled = gymnasium.wrappers.TransformReward(Endless(), lambda reward: 2 * reward)
    batch = memory.sample(100, hindsight=Hindsight(doubled))
    assert set(batch.reward[:80]) == {0, -2}
    with pytest.raises(InputError, match="more to the reward than shift and scale"):
        Hindsight(gymnasium.wrappers.ClipReward(Endless(), -1, 1))


class Curriculum(Reach):
    """Its radius is set by a reset, and grows. Its reward writes to its argument."""

    resets = 0

    def reset(self, **options):
        self.resets += 1
        self.radius = 0.2 if self.resets < 5 else 99
        return super().reset(**options)

    def step(self, action):
        self.point, self.steps = self.point + action, self.steps + 1
        reward = float(self.compute_reward(self.point.copy(), self.goal, {}))
        return self._observe(), reward, False, self.steps == 10, {}

    def compute_reward(self, achieved, desired, info):
        achieved -= desired
        return (np.linalg.norm(achieved, axis=-1) < self.radius) - 1.0


def test_a_reward_may_need_a_reset_and_write_to_goals_but_not_change(tmp_path):
    settings = {"her_goals": 4, "warmup_steps": 10, "hidden_sizes": 4, "batch_size": 16}
    plain = train("td3", Reach, tmp_path / "plain", steps=25, **settings)
    writing = train("td3", Curriculum, tmp_path / "writing", steps=25, **settings)
    assert_same_state(plain.get_weights(), writing.get_weights())
    with pytest.raises(InputError, match="compute_reward disagrees with step"):
        train("td3", Curriculum, tmp_path / "long", steps=120, **settings)


class NoReward(Reach):
    compute_reward = None


class NeedsInfo(Reach):
    def compute_reward(self, achieved, desired, info):
        return info["energy"]


@pytest.mark.parametrize(
    ("algo", "env", "message"),
    [
        ("sac", "Pendulum-v1", "dict observations whose 'achieved_goal'"),
        ("dqn", "pong", "an Atari game or a batched simulator has none"),
        ("td3", NoReward, "compute_reward.*NoReward does not define"),
        ("ddpg", NeedsInfo, "infos are not stored"),
    ],
)
def test_an_environment_without_goals_is_refused_before_training(tmp_path, algo, env, message):
    with pytest.raises(InputError, match=message):
        train(algo, env, tmp_path, her_goals=4)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_hindsight_solves_what_plain_replay_does_not(tmp_path):
    def solved(her_goals):
        options = {"steps": 6000, "warmup_steps": 200, "hidden_sizes": 64, "batch_size": 64}
        options |= {"lr": 1e-2, "target_every": 20}
        agent = train("dqn", env, tmp_path / str(her_goals), her_goals=her_goals, **options)
        scores = parl_algos.evaluate(agent, env, 100)
        return np.mean(np.array(scores["returns"]) > -np.array(scores["lengths"]))

    def env():
        return BitFlipping(8)

    assert solved(4) > 0.8
    assert solved(0) < 0.3
