"""One seed gives one result, whichever generator an environment draws from."""

import functools
import random
import threading
from random import random as uniform

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_equal

import parl_algos
from parl_algos.env import make_env
from tests.tasks import Counter, same_weights, train

SHORT = {"steps": 60, "num_envs": 2, "hidden_sizes": 4, "lr_decay": False}


class Simulator:
    def __init__(self):
        self.rng = np.random.default_rng()


SOURCES = {
    "np.random": lambda env: np.random.normal(),
    "random": lambda env: random.gauss(0, 1),
    "imported": lambda env: uniform(),
    "generator": lambda env: env.simulator.rng.random(),
    "RandomState": lambda env: env.state.rand(),
    "Random": lambda env: env.python.random(),
    "fresh": lambda env: np.random.default_rng().random() + random.Random().random(),
    "seeded by None": lambda env: np.random.rand() + random.random() + env.rng.random(),
}


class Noise(gymnasium.Env):
    """Observes and pays draws from one source, which it first uses at step ``first``."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, source="np.random", first=0):
        self.source, self.first, self.total = source, first, 0
        self.simulator, self.state = Simulator(), np.random.RandomState()
        self.python = random.Random()

    def draw(self):
        return SOURCES[self.source](self) if self.total >= self.first else 0.0

    def reset(self, *, seed=None, options=None):
        if self.source == "seeded by None":
            np.random.seed(seed)
            random.seed(seed)
            self.rng = np.random.default_rng(seed)
        self.steps, self.start = 0, self.draw()
        return np.float32([self.start, 0]), {}

    def step(self, action):
        self.steps, self.total = self.steps + 1, self.total + 1
        obs = np.float32([self.start, self.draw()])
        return obs, self.start, self.steps == 3, False, {}


class Built(Noise):
    """Also draws as it is built."""

    def __init__(self):
        super().__init__()
        self.offset = np.random.rand() + random.random()

    def draw(self):
        return super().draw() + self.offset


class Always:
    def __init__(self, action):
        self.predict = lambda obs: action


def play(env, steps):
    return np.array([env.step([0] * env.num_envs)[0] for _ in range(steps)])


def global_states():
    return np.random.get_state(), random.getstate()


@pytest.mark.parametrize("source", SOURCES)
def test_the_seed_governs_each_copy_and_episode_and_is_restored(source):
    def opened(seed):
        env = make_env(Noise, 2, env_kwargs={"source": source})
        env.reset(seed=seed)
        return env

    env = opened(1)
    steps = play(env, 10)
    assert_equal(play(opened(1), 10), steps)
    assert not np.isin(play(opened(2), 10)[..., 0], steps[..., 0]).any()
    assert len(set(steps[..., 0].ravel())) == 2 * 4  # A start for each copy and episode.
    restored = opened(3)
    assert_equal(restored.load_state_dict(env.state_dict()), steps[-1])
    assert_equal(play(restored, 10), play(env, 10))


def test_a_draw_that_comes_late_is_governed_too():
    def last_steps():
        env = make_env(Noise, seed=0, env_kwargs={"source": "imported", "first": 700})
        env.reset()
        return play(env, 705)[-3:]

    steps = last_steps()
    assert steps.any() and (steps == last_steps()).all()


def test_a_constructors_draws_go_by_the_seed_and_the_copy():
    offsets = make_env(Built, 3, seed=0).get_attr("offset")
    assert len({*offsets, *make_env(Built, 3, seed=1).get_attr("offset")}) == 6
    assert make_env(Built, 2, seed=0, first_copy=1).get_attr("offset") == offsets[1:]


def test_a_generator_that_the_environment_has_seeded_is_left_alone():
    class Fixed(Noise):
        def __init__(self):
            super().__init__("generator")
            self.simulator.rng = np.random.default_rng(7)

    assert make_env(Fixed, seed=0).reset()[0][0, 0] == np.float32(np.random.default_rng(7).random())


def test_a_run_repeats_whatever_else_draws_and_resumes_exactly(tmp_path, caplog):
    def draws(run):
        np.random.rand(), random.random()

    weights = train("a2c", Built, tmp_path / "plain", **SHORT).get_weights()
    disturbed = train("a2c", Built, tmp_path / "busy", eval_every=20, callbacks=[draws], **SHORT)
    assert same_weights(weights, disturbed.get_weights())
    train("a2c", Built, tmp_path / "parts", **{**SHORT, "steps": 20})
    resumed = train("a2c", Built, tmp_path / "parts", resume=True, steps=60)
    assert same_weights(weights, resumed.get_weights()) and not caplog.records


@pytest.mark.slow
@pytest.mark.parametrize("where", [{"subprocesses": True}, {"collectors": 2}])
def test_other_processes_draw_the_same(tmp_path, where):
    here = train("a2c", Built, tmp_path / "here", **SHORT)
    there = train("a2c", Built, tmp_path / "there", **SHORT, **where)
    assert same_weights(here.get_weights(), there.get_weights())


def test_every_policy_meets_the_same_episodes():
    class Hungry(Noise):
        def step(self, action):
            np.random.rand(action)
            return super().step(action)

    scores = functools.partial(parl_algos.evaluate, env=Hungry, episodes=6, num_envs=2)
    returns = scores(Always(0))["returns"]
    assert returns == scores(Always(1))["returns"] and len(set(returns)) == 6
    assert not set(returns) & set(scores(Always(0), seed=1)["returns"])


def test_a_users_own_vector_repeats_too():
    def returns():
        vector = gymnasium.vector.SyncVectorEnv([Noise] * 2)
        return parl_algos.evaluate(Always(0), vector, 4)["returns"]

    assert returns() == returns() and len(set(returns())) == 4


def test_the_callers_generators_are_left_as_they_were(tmp_path):
    np.random.seed(5), random.seed(5)
    np.random.normal(), random.gauss(0, 1)  # Each now holds a spare number.
    before = global_states()
    parl_algos.evaluate(train("a2c", Built, tmp_path, eval_every=30, **SHORT), Built, 2)
    assert_equal(global_states(), before)
    with pytest.raises(ZeroDivisionError):
        make_env(lambda: random.random() / 0)
    assert_equal(global_states(), before)
    np.random.seed(0), random.seed(0)
    first = np.random.default_rng().random(), random.Random().random()
    np.random.seed(0), random.seed(0)
    assert not set(first) & {np.random.default_rng().random(), random.Random().random()}


def test_steps_that_overlap_in_two_threads_give_the_generators_back():
    entered = [threading.Event(), threading.Event()]
    released = [threading.Event(), threading.Event()]

    class Waiting(Noise):
        def step(self, action):
            entered[action].set()
            released[action].wait(10)
            return super().step(action)

    envs = [make_env(Waiting), make_env(Waiting)]
    random.seed(0), np.random.seed(0)
    before = global_states()
    threads = [threading.Thread(target=env.step, args=([i],)) for i, env in enumerate(envs)]
    for env, thread, event in zip(envs, threads, entered, strict=True):
        env.reset()
        thread.start()
        event.wait(10)
    for thread, event in zip(threads, released, strict=True):
        event.set()
        thread.join()
    assert_equal(global_states(), before)


def test_an_environment_may_be_collected_while_the_generators_change_hands(monkeypatch):
    class Drawing(Counter):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, np.random.random(), *rest

    def rewards():
        with make_env(Drawing, seed=0) as env:
            env.reset()
            return [env.step([0])[1].item() for _ in range(3)]

    def close_another_and_get():
        garbage.envs[0].close()  # As a finalizer would.
        return np.random.get_bit_generator()

    expected, garbage = rewards(), make_env(Counter)
    monkeypatch.setattr("parl_algos.env.draws.get_bit_generator", close_another_and_get)
    assert rewards() == expected
