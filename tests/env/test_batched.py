"""Batched simulators and environment objects, as the sources of a run."""

import functools
import json
import sys

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import parl_algos
from parl_algos._base.nest import take_rows
from parl_algos.agents import RolloutAgent
from parl_algos.algorithms import A2C, IMPALA, Update
from parl_algos.collect import Collector
from parl_algos.data import PolicyStep, load_dataset
from parl_algos.env import check_env, make_env
from parl_algos.errors import InputError, InputTypeError, NonFiniteError
from parl_algos.models import ActorCritic
from tests.env.simulators import SMALL_OBSERVATIONS, Walk, Walks

MODES = list(AutoresetMode)
QUIET = {"progress": False}


class ByRule:
    action_masks = needs_next_mask = True

    def act(self, obs, action_mask):
        prefers_high = obs["episode"] % 3 > 0
        highest = 2 - action_mask[:, ::-1].argmax(axis=1)
        return np.where(prefers_high, highest, action_mask.argmax(axis=1))

    def to_env(self, action):
        return action


def rows_and_episodes(env, steps=30):
    collector = Collector(env, ByRule())
    rows = [[] for _ in range(env.num_envs)]
    episodes = [[] for _ in range(env.num_envs)]
    endings = []
    while min(map(len, rows)) < steps:
        step, ended = collector.step()
        present = step.extras.pop("present", np.ones((env.num_envs, 1), bool))
        for copy in np.flatnonzero(present):
            rows[copy].append(take_rows(step, copy))
        for each in ended:
            info = each.info["is_success"], each.info["c"]["fuel"]
            episodes[each.copy].append((each.episode_return, each.episode_length, *info))
            endings.append(each.step)
    assert collector.steps == sum(map(len, rows))
    assert len(set(endings)) == len(endings)
    return [each[:steps] for each in rows], [each[:6] for each in episodes]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["arrays", "gymnasium"])
def test_copies_and_batches_give_the_same_rows(kind, mode):
    starts = iter(range(4))
    expected = rows_and_episodes(make_env(lambda: Walk(next(starts)), 4))
    if kind == "arrays":
        env = Walks(4, mode, small=False)
    else:
        env = SyncVectorEnv([functools.partial(Walk, i) for i in range(4)], autoreset_mode=mode)
    np.testing.assert_equal(rows_and_episodes(make_env(env)), expected)
    assert {row.discount for rows in expected[0] for row in rows if row.last} == {0, 1}


SMALL = {"hidden_sizes": (8,), "eval_episodes": 3, **QUIET}
REPLAY = {"warmup_steps": 200, "batch_size": 16, "updates_per_step": 0.01}
RUNS = {
    "ppo": {"rollout_steps": 8, "batch_size": 32, "epochs": 1},
    "ppo-lstm": {"rollout_steps": 8, "batch_size": 32, "epochs": 1, "recurrent": True},
    "a2c": {},
    "impala": {},
    "reinforce": {},
    "dqn": {**REPLAY, "priority_exponent": 0.6},
    "dqn-lstm": {**REPLAY, "recurrent": True},
    "td3": REPLAY,
    "sac": REPLAY,
}


@pytest.mark.parametrize("name", RUNS)
def test_an_idle_row_is_not_counted_logged_measured_or_kept(name, tmp_path):
    algo = name.partition("-")[0]
    env = Walks(16, continuous=algo in ("td3", "sac"))
    options = {"steps": 600, "log_info": ["c.fuel", "name"], **SMALL, **RUNS[name]}
    seen = []
    agent = parl_algos.train(algo, env, run_dir=tmp_path, callbacks=[seen.append], **options)
    assert seen[-1].step == env.real_steps
    assert seen[-1].losses
    state = agent.state_dict()
    assert state["rewards"]["moments"]["count"] == env.real_steps
    if algo != "reinforce":  # Its unfinished episodes wait.
        assert state["observations"]["obs.place"]["count"] == env.real_steps
    if agent.memory is not None:
        assert len(agent.memory) == env.real_steps
        assert agent.memory.sample(500).reward.min() >= 1
    curve = pd.read_csv(tmp_path / "metrics.csv")
    assert len(curve) == (env.episode - 1 + env.ended).sum()
    assert curve["episode_length"].between(1, 4).all()
    assert (curve["is_success"] == (curve["info/c.fuel"] >= 2.5)).all()
    assert set(curve["info/name"]) == {"walks"}


class Spy(A2C):
    def update(self, batch):
        self.batch = batch
        return Update({})


class VTraceSpy(IMPALA):
    def loss(self, batch, returns):
        self.batch = batch
        self.targets = returns.vs.numpy()
        return super().loss(batch, returns)


@pytest.mark.parametrize("algorithm", [Spy, VTraceSpy])
def test_returns_stop_at_an_ending_and_skip_the_idle_row(algorithm):
    env = Walks(2)
    model = ActorCritic(SMALL_OBSERVATIONS, env.single_action_space, ())
    model.critic.layers[0].weight.set_value(np.zeros((2, 1), np.float32))
    model.critic.layers[0].bias.set_value(np.float32([8]))
    alg = Spy(model, 0.5) if algorithm is Spy else VTraceSpy(model, 6, 0.5, 0.5, 1.0, 1.0)
    spaces = SMALL_OBSERVATIONS, env.single_action_space
    agent = RolloutAgent(alg, *spaces, rollout_steps=6, gamma=0.5, gae_lambda=1.0)
    actions = iter(np.array([[2, 1], [2, 2], [0, 0], [1, 2], [1, 0], [0, 1]]))
    agent.act = lambda obs, action_mask: PolicyStep(next(actions))
    Collector(env, agent).advance(0.0)
    # Copy 0 goes 1, 3, 5, idles, and goes 2, 3, 4, 4. Copy 1 goes 2, 3, 5, idles, goes 3, 5, idles,
    # and goes 0, 1. Every state's value is 8.
    first_copy = [3 + 0.5 * 3, 3, 2 + 0.5 * (2 + 0.5 * 5), 2 + 0.5 * 5, 1 + 0.5 * 8]
    returns = alg.batch.returns.numpy() if algorithm is Spy else alg.targets
    np.testing.assert_allclose(returns[[0, 2, 4, 6, 7]], first_copy, rtol=1e-5)
    assert len(returns) == 9


def test_python_does_no_more_for_more_copies(tmp_path):
    def calls(copies, algo, **settings):
        count = 0

        def note(frame, event, argument):
            nonlocal count
            count += event == "call"

        class Watch(parl_algos.run.Callback):
            updates = 0

            def on_update(self, run):
                self.updates += 1
                sys.setprofile(note if 2 <= self.updates < 5 else None)
                return self.updates < 5

        options = {"callbacks": [Watch()], "log_info": ["c.fuel"], "eval_every": 0, **SMALL}
        folder = tmp_path / f"{algo}{copies}"
        parl_algos.train(algo, Walks, num_envs=copies, run_dir=folder, **options, **settings)
        return count

    for algo, settings in (("a2c", {}), ("dqn", {"warmup_steps": 10**6})):
        assert calls(2048, algo, **settings) < calls(128, algo, **settings) + 1000


def test_ppo_stays_on_a_tape_whatever_the_number_of_idle_rows(tmp_path, descents):
    if not parl_algos.core.kernel_status().startswith("native"):
        pytest.skip("tapes need the kernels")
    parl_algos.train("ppo", Walks(16), run_dir=tmp_path, steps=2500, epochs=1, **SMALL)
    assert descents.on_tape > 8
    assert not descents.eager


@pytest.mark.parametrize(
    ("algo", "env", "asked", "expected"),
    [
        ("ppo", Walks, {"num_envs": 1024}, {"rollout_steps": 32, "batch_size": 1024}),
        ("ppo", Walks, {}, {"num_envs": 4, "rollout_steps": 256, "batch_size": 256}),
        ("ppo", CartPoleVectorEnv, {}, {"num_envs": 8, "rollout_steps": 128}),
        ("ppo", lambda: Walks(64), {}, {"num_envs": 64, "eval_every": 25_000}),
        ("ppo", CartPoleEnv(), {}, {"num_envs": 1, "rollout_steps": 1024, "eval_every": 0}),
        ("dqn", Walks(256), {}, {"updates_per_step": 8 / 256, "steps": 800_000, "eval_every": 0}),
    ],
)
def test_defaults_follow_the_number_of_copies(algo, env, asked, expected, tmp_path):
    class Stop(parl_algos.run.Callback):
        def on_start(self, run):
            run.stop()

    parl_algos.train(algo, env, run_dir=tmp_path, callbacks=[Stop()], **asked, **QUIET)
    assert json.loads((tmp_path / "config.json").read_text()).items() >= expected.items()


def test_a_resumed_run_goes_on_with_fresh_episodes_and_its_memory(tmp_path):
    options = {"run_dir": tmp_path, "num_envs": 16, **REPLAY, **SMALL}
    first = parl_algos.train("dqn", Walks, steps=300, **options)
    resumed = parl_algos.train("dqn", Walks, steps=600, resume=True, **options)
    assert len(resumed.memory) == resumed.steps >= 600 > first.steps
    assert pd.read_csv(tmp_path / "metrics.csv")["episode_length"].max() == 4
    assert len(pd.read_csv(tmp_path / "evaluations.csv")) == 2


def test_evaluation_and_its_record_leave_idle_rows_out(tmp_path):
    agent = parl_algos.train("a2c", Walks, steps=8, run_dir=tmp_path / "run", **SMALL)
    scores = parl_algos.evaluate(agent, Walks(2), 9, record=tmp_path / "d.npz")
    rows = load_dataset(tmp_path / "d.npz")
    assert len(rows.reward) == sum(scores["lengths"])
    assert rows.reward.sum() == sum(scores["returns"])
    assert check_env(Walks) > 5


def spoiled(change, mode=AutoresetMode.NEXT_STEP):
    class Spoiled(Walks):
        def step(self, actions):
            result = list(super().step(actions))
            if self.real_steps == 8:
                result[0] = {"place": self.place.copy()}
                change(result)
            return tuple(result)

    return Spoiled(4, mode)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: r[0]["place"].put(5, np.nan), r"copy 2, episode 1, step 2: .*'place'\]\[1\]"),
        (lambda r: r[1].put(3, np.inf), "copy 3, episode 1, step 2: reward must be a finite"),
        (lambda r: r[0].update(place=np.zeros((4, 3))), r"copy 0, .*step 2: .*shape \(2,\), got"),
        (lambda r: r[0].update(place=np.zeros((3, 2))), r"step 2: .*'place'.* each of 4 copies"),
        (lambda r: r[0].clear(), r"step 2: observation\['place'\] is missing"),
        (lambda r: r.__setitem__(1, 1.0), "step 2: reward must have a row for each of 4"),
        (lambda r: r.__setitem__(2, np.array([0, 0.5, 0, 0])), "copy 1, .*terminated must be a"),
        (lambda r: r[4]["action_mask"].fill(False), "of copy . at step 2 .* has no legal action"),
        (lambda r: r.pop(), "step must return .* got 4 values"),
    ],
)
def test_a_bad_batch_names_the_field_the_copy_and_the_step(change, message, tmp_path):
    env = spoiled(change)
    with pytest.raises((InputError, NonFiniteError), match=message):
        rows_of_slow_walk(env)


def rows_of_slow_walk(env):
    class Slow(ByRule):
        def act(self, obs, action_mask):
            return action_mask.argmax(axis=1)

    collector = Collector(env, Slow())
    return [collector.step() for _ in range(3)]


class ResetsAll(Walks):
    def reset(self, *, seed=None, options=None):
        return super().reset()


class NeverResets(Walks):
    def step(self, actions):
        self.ended[:] = False
        return super().step(actions)


def saying(mode, actual=AutoresetMode.NEXT_STEP):
    wrapper = gymnasium.vector.VectorWrapper(Walks(4, actual))
    wrapper.metadata = {} if mode is None else {"autoreset_mode": mode}
    return wrapper


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (saying("sometimes"), {}, "must be AutoresetMode.NEXT_STEP, .* got 'sometimes'"),
        (saying(None), {}, "does not say when it resets"),
        (Walks(4), {"num_envs": 8}, "num_envs=8 cannot be had"),
        (Walks, {"collectors": 2}, "collectors is for copies"),
        (Walks, {"wrappers": [gymnasium.wrappers.ClipAction]}, "must take a vector environment"),
        (CartPoleEnv(), {"num_envs": 2}, "num_envs=2 cannot be had"),
        (CartPoleEnv(), {"subprocesses": True}, "stepped as it is"),
        (CartPoleEnv(), {"eval_every": 100}, "Give a second one as eval_env"),
        (CartPoleEnv(), {"env_kwargs": {"g": 1}}, "not an option of this CartPoleEnv"),
    ],
)
def test_what_cannot_work_is_refused_before_training(env, options, message, tmp_path):
    with pytest.raises((InputError, InputTypeError), match=message):
        parl_algos.train("ppo", env, run_dir=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (saying(AutoresetMode.SAME_STEP), r"ended without info\['final_obs'\]"),
        (saying(AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP), "correct one of the two"),
        (NeverResets(4, continuous=True), "ended again in the step after their end"),
        (ResetsAll(4, AutoresetMode.DISABLED), "reset changed copies that had not ended"),
    ],
)
def test_a_mode_that_is_not_kept_is_refused(env, message, tmp_path):
    with pytest.raises(InputError, match=message):
        parl_algos.train("ppo", env, run_dir=tmp_path, **QUIET)


class Counted(CartPoleEnv):
    def __init__(self, push=10.0):
        super().__init__()
        self.push = self.force_mag = push
        self.steps = self.closings = 0

    def step(self, action):
        self.steps += 1
        return super().step(action)

    def close(self):
        self.closings += 1


def test_an_object_is_used_as_it_is_and_stays_open(tmp_path, caplog):
    env = Counted()
    other = Counted()
    options = {"run_dir": tmp_path, "rollout_steps": 10, "eval_env": other, **SMALL}
    agent = parl_algos.train("a2c", env, steps=50, **options)
    assert env.steps == 50
    assert other.steps == sum(parl_algos.evaluate(agent, Counted(), 3, 1_000_000)["lengths"])
    assert env.closings == other.closings == 0
    assert not caplog.records
    used = Counted()
    used.reset(seed=5)
    parl_algos.train("a2c", used, steps=60, resume=True, **options)
    with pytest.raises(InputError, match="another task"):
        parl_algos.train("a2c", Counted(push=3.0), steps=70, resume=True, **options)


def test_a_result_of_make_env_keeps_its_masks(tmp_path):
    env = make_env(Walk, 2)
    agent = parl_algos.train("a2c", env, steps=40, run_dir=tmp_path, **SMALL)
    assert agent.trained_with_masks


@pytest.mark.slow
def test_gymnasiums_batched_cartpole_is_learned(tmp_path):
    options = {"num_envs": 256, "stop_at_return": 475, **QUIET}
    agent = parl_algos.train("ppo", CartPoleVectorEnv, run_dir=tmp_path, **options)
    assert parl_algos.evaluate(agent, "CartPole-v1", 20)["mean_return"] > 400


def test_without_a_final_info_the_steps_own_counts(tmp_path):
    class Arrives(Walks):
        def step(self, actions):
            obs, reward, terminated, truncated, info = super().step(actions)
            info.pop("final_info", None)
            return obs, reward, terminated, truncated, {**info, "is_success": terminated}

    agent = parl_algos.train("a2c", Walks(4, continuous=True), steps=20, run_dir=tmp_path, **QUIET)
    rates = [
        parl_algos.evaluate(agent, kind(4, AutoresetMode.SAME_STEP, True), 16)["success_rate"]
        for kind in (Walks, Arrives)
    ]
    assert rates[0] == rates[1] > 0


def test_an_object_with_another_time_limit_is_another_task(tmp_path):
    options = {"run_dir": tmp_path, "resume": "auto", **QUIET}
    for steps in (10, 20):
        parl_algos.train("a2c", gymnasium.make("CartPole-v1"), steps=steps, **options)
    with pytest.raises(InputError, match="another task"):
        parl_algos.train("a2c", gymnasium.make("CartPole-v1", max_episode_steps=9), **options)


def test_the_check_finds_a_fault_that_only_several_copies_show():
    class OnlyEndedRows(Walks):
        def __init__(self, num_envs=256):
            super().__init__(num_envs, mode=AutoresetMode.SAME_STEP)

        def step(self, actions):
            obs, reward, terminated, truncated, info = super().step(actions)
            if "final_obs" in info:
                ended = terminated | truncated
                info["final_obs"] = {key: part[ended] for key, part in info["final_obs"].items()}
            return obs, reward, terminated, truncated, info

    with pytest.raises(InputError, match=r"info\['final_obs'\].* a row for each of 7 copies"):
        check_env(OnlyEndedRows)
