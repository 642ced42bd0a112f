"""Training with collectors in other processes."""

import csv
import functools
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import gymnasium
import numpy as np
import paddle
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from parl_algos import Model, train
from parl_algos._base.workers import Server, surroundings
from parl_algos.algorithms import IMPALA
from parl_algos.collect import CollectorError
from parl_algos.errors import InputError, InputTypeError
from parl_algos.run import collectors
from parl_algos.run.store.folder import RunFolder
from tests.cluster.toys import LIMIT, Marked, survivors
from tests.env.processes import ROOT, environment

pytestmark = pytest.mark.slow

QUIET = {"progress": False, "eval_every": 0, "threads": 1, "hidden_sizes": (8,)}
TD3 = {**QUIET, "batch_size": 8, "warmup_steps": 20, "memory_size": 1000}
SHORT = {"max_episode_steps": 35}
FEATURES = {
    **TD3,
    **{"collectors": 2, "num_envs": 3, "max_policy_lag": 12, "updates_per_step": 0.5},
    **{"noise": "ou", "n_step": 3, "priority_exponent": 0.6},
    **{"normalize_obs": True, "normalize_reward": True, "env_kwargs": {"max_episode_steps": 7}},
}


class InProcessWorker:
    """The same server without a process, for tests of what is computed rather than where."""

    def __init__(self):
        path = sys.path.copy()
        self._server, self._replies = Server(surroundings()), []
        sys.path[:] = path

    def send(self, message):
        self._replies.append(self._server.handle(message))

    def receive(self):
        return self._replies.pop(0)

    def dismiss(self):
        self._server.close()

    def kill(self, deadline):
        pass


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(collectors, "ProcessWorker", InProcessWorker)


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


def episodes(run):
    with open(run / "metrics.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    steps = [int(row["step"]) for row in rows]
    assert steps == sorted(set(steps))
    return [(int(r["step"]), float(r["episode_return"]), int(r["episode_length"])) for r in rows]


def assert_same_run(agent, other):
    for name, weight in agent.get_weights().items():
        assert_array_equal(weight, other.get_weights()[name], name)
    assert episodes(agent.run_dir) == episodes(other.run_dir) != []


def stop_at(step):
    return lambda run: run.step >= step and run.stop()


def test_a2c_gives_the_run_of_one_process_through_a_resume(tmp_path):
    settings = {**QUIET, "steps": 600, "num_envs": 5, "normalize_obs": True}
    alone = train("a2c", "CartPole-v1", run_dir=tmp_path / "a", **settings)
    shared = {"run_dir": tmp_path / "b", "collectors": 2, **settings}
    train("a2c", "CartPole-v1", callbacks=[stop_at(275)], **shared)
    assert_same_run(train("a2c", "CartPole-v1", resume=True, **shared), alone)


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("reinforce", "CartPole-v1", {"steps": 400, "recurrent": True}),
        (
            "a2c",
            "breakout",
            {"steps": 80, "num_envs": 2, "hidden_sizes": None, "env_kwargs": SHORT},
        ),
    ],
)
def test_other_on_policy_runs_are_those_of_one_process(tmp_path, in_process, algo, env, settings):
    run = functools.partial(train, algo, env, **{**QUIET, **settings})
    assert_same_run(run(run_dir=tmp_path / "a"), run(run_dir=tmp_path / "b", collectors=2))


def test_an_id_that_only_the_learner_has_registered_works(tmp_path, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Mine-v0", Marked, max_episode_steps=4)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    train("a2c", spec.id, run_dir=tmp_path, steps=8, num_envs=1, collectors=1, **QUIET)
    assert [(step, length) for step, _, length in episodes(tmp_path)] == [(4, 4), (8, 4)]


def test_td3_resumes_exactly_whatever_the_host_and_the_checkpoints(tmp_path, monkeypatch):
    run = functools.partial(train, "td3", "Pendulum-v1", steps=150, **FEATURES)
    run(run_dir=tmp_path / "a", callbacks=[stop_at(75)], checkpoint_every=10)
    monkeypatch.setattr(collectors, "ProcessWorker", InProcessWorker)
    resumed, unbroken = run(run_dir=tmp_path / "a", resume=True), run(run_dir=tmp_path / "b")
    assert_same_run(resumed, unbroken)
    assert (resumed.steps, len(resumed.memory)) == (150, 150)
    assert resumed.state_dict()["updates"] == (150 - 20) * 0.5
    assert [step for step, _, _ in episodes(tmp_path / "a")][:4] == [19, 20, 21, 40]


def test_sac_resumes_exactly_with_nested_observations(tmp_path, in_process):
    def nested():
        env = gymnasium.make("Pendulum-v1", max_episode_steps=7)
        box, sign = env.observation_space, gymnasium.spaces.Discrete(2)
        space = gymnasium.spaces.Dict(z=box, a=gymnasium.spaces.Tuple([sign, box]))
        return gymnasium.wrappers.TransformObservation(
            env, lambda obs: {"z": obs, "a": (int(obs[0] > 0), -obs)}, space
        )

    run = functools.partial(train, "sac", nested, steps=60, collectors=2, max_policy_lag=16, **TD3)
    run(run_dir=tmp_path / "a", callbacks=[stop_at(30)])
    assert_same_run(run(run_dir=tmp_path / "a", resume=True), run(run_dir=tmp_path / "b"))


@pytest.mark.parametrize(("most", "lags"), [(1, [0, 1, 1, 1, 1, 1]), (4, [0, 1, 2, 3, 2, 3])])
def test_impala_lags_within_its_bound_and_resumes_exactly(tmp_path, in_process, most, lags):
    settings = {"collectors": 2, "num_envs": 3, "rollout_steps": 8, "recurrent": True}
    run = functools.partial(
        train, "impala", "CartPole-v1", steps=144, max_policy_lag=most, **settings, **QUIET
    )
    seen = []
    unbroken = run(
        run_dir=tmp_path / "a", callbacks=[lambda run: seen.append(run.losses["policy_lag"])]
    )
    assert seen == lags
    run(run_dir=tmp_path / "b", callbacks=[stop_at(72)], checkpoint_every=24)
    assert_same_run(run(run_dir=tmp_path / "b", resume=True), unbroken)


def test_impala_corrects_by_the_probabilities_of_the_weights_that_acted(
    tmp_path, in_process, monkeypatch
):
    log_ratios, update = [], IMPALA.update

    def watched(self, batch):
        distribution, _ = batch.evaluate(self)
        log_ratios.append((distribution.log_prob(batch.action) - batch.log_prob).abs().max().item())
        return update(self, batch)

    monkeypatch.setattr(IMPALA, "update", watched)
    train("impala", "CartPole-v1", run_dir=tmp_path, steps=256, collectors=2, lr=0.05, **QUIET)
    assert log_ratios[0] < 1e-6 < 1e-2 < log_ratios[1]


def test_a_run_of_the_first_format_resumes(tmp_path, in_process):
    shutil.copytree(ROOT / "tests" / "fixtures" / "collectors-v1", tmp_path / "run")
    agent = train("td3", "Pendulum-v1", run_dir=tmp_path / "run", resume=True, steps=42)
    assert episodes(agent.run_dir)[-1][::2] == (42, 7)  # Begun before the checkpoint, at step 30.


class Dial(Model):
    """Acts ``level / 1000`` everywhere, and no update changes that."""

    def __init__(self):
        super().__init__()
        self.actor, self.critic = paddle.nn.Linear(2, 1), paddle.nn.Linear(3, 1)
        self.register_buffer("level", paddle.zeros([1]))

    def policy(self, obs):
        return 0 * self.actor(obs) + self.level / 1000

    def value(self, obs, action):
        return self.critic(paddle.concat([obs, action], 1))

    def get_actor_params(self):
        return self.actor.parameters()

    def get_critic_params(self):
        return self.critic.parameters()


def lane(agent, index, lanes=2):
    size = len(agent.memory) // lanes
    return agent.memory.sample_batch_by_index(np.arange(size) + index * size)


@pytest.mark.parametrize(("lag", "model"), [(4, Dial), (21, Dial())])
def test_the_warm_up_is_exact_and_the_lag_is_bounded(tmp_path, in_process, lag, model):
    def show_updates(run):
        run.agent.alg.model.level.set_value(np.float32([run.agent.state_dict()["updates"]]))

    settings = {**TD3, "collectors": 2, "max_policy_lag": lag, "noise_sigma": 0, "steps": 120}
    del settings["hidden_sizes"]
    agent = train(
        "ddpg", Marked, model=model, run_dir=tmp_path, callbacks=[show_updates], **settings
    )
    first, second = (lane(agent, index)[1].ravel() * 1000 for index in (0, 1))
    assert np.abs(first[:10] - second[:10]).min() > 0  # Uniform, each from its own generator.
    assert_array_equal(first[10:], second[10:])
    lacking = 2 * np.arange(50) - first[10:].round()  # One process would lack none.
    assert lacking.min() >= 0
    assert lag - 4 < lacking.max() <= lag


def test_collectors_reset_their_noise_and_follow_the_statistics(tmp_path, in_process):
    settings = {**TD3, "collectors": 2, "warmup_steps": 0, "updates_per_step": 0.001, "steps": 1000}
    noise = {"noise": "ou", "noise_theta": 0, "noise_sigma": 0.01}
    own = {**settings, "model": Dial, "hidden_sizes": None}
    agent = train("ddpg", Marked, run_dir=tmp_path / "a", **own, **noise)
    spread = lane(agent, 0)[1].reshape(-1, LIMIT).std(0)  # Of a random walk from each reset.
    assert_allclose(spread, 0.01 * np.sqrt(np.arange(1, LIMIT + 1)), rtol=0.35)

    settings.update(noise_sigma=0, normalize_obs=True, updates_per_step=1e-9, steps=2000)
    agent = train("ddpg", "Pendulum-v1", run_dir=tmp_path / "b", **{**settings, "memory_size": 8})
    obs, action = lane(agent, 0)[:2]
    unscaled = agent.alg.predict(paddle.to_tensor(obs)).numpy()
    assert np.abs(action - agent.predict(obs) / 2).max() < np.abs(action - unscaled).max() / 2


def test_a_dead_off_policy_collector_is_replaced_and_no_episodes_are_joined(tmp_path, caplog):
    fault = {"fault": "die", "after": 13, "once": str(tmp_path / "died")}
    settings = {**TD3, "collectors": 1, "max_policy_lag": 8, "steps": 50, "env_kwargs": fault}
    agent = train("td3", Marked, run_dir=tmp_path / "run", **settings)
    assert "collector 0 (copies 0 to 0) died (signal 9)" in caplog.text
    assert len(agent.memory) == 50
    # Three chunks of four steps arrived, so the second episode was cut after two.
    assert [step for step, _, _ in episodes(agent.run_dir)] == [10, 22, 32, 42]
    sampled = agent.memory.sample_episodes(200)
    assert {len(episode.reward) for episode in sampled} == {2, LIMIT}
    assert all(len(set(episode.reward)) == 1 and episode.discount.all() for episode in sampled)


def test_a_dead_on_policy_collector_is_replaced_and_no_episodes_are_joined(tmp_path):
    rollouts = []

    def watch(run):
        update = type(run.agent).update

        def spy(progress):
            rollouts.append(list(run.agent._steps))
            return update(run.agent, progress)

        run.agent.update = spy

    fault = {"fault": "die", "after": 12, "once": str(tmp_path / "died")}
    settings = {**QUIET, "collectors": 2, "num_envs": 2, "steps": 50, "env_kwargs": fault}
    train("a2c", Marked, run_dir=tmp_path / "run", callbacks=[watch], rollout_steps=5, **settings)
    assert [len(rollout) for rollout in rollouts] == [5, 3, 5, 5]
    for rollout in rollouts:
        for step, following in itertools.pairwise(rollout):
            assert_array_equal(step.last, step.reward != following.reward)
    logged = [(step, length) for step, _, length in episodes(tmp_path / "run")]
    assert logged == [(19, LIMIT), (20, LIMIT), (43, LIMIT), (44, LIMIT)]


def test_a_dead_collector_of_impala_is_replaced(tmp_path, caplog):
    fault = {"fault": "die", "after": 13, "once": str(tmp_path / "died")}
    settings = {"collectors": 1, "num_envs": 1, "rollout_steps": 4, "max_policy_lag": 1, **QUIET}
    train("impala", Marked, run_dir=tmp_path / "run", steps=40, env_kwargs=fault, **settings)
    assert "collector 0 (copies 0 to 0) died (signal 9)" in caplog.text
    assert [step for step, _, _ in episodes(tmp_path / "run")] == [10, 22, 32]


def test_a_checkpoint_is_written_although_the_collector_is_gone(tmp_path, monkeypatch):
    def kill_and_stop(run):
        if run.step == 25:
            (collector,) = set(psutil.Process().children()) - before
            collector.kill()
            run.stop()

    before = set(psutil.Process().children())
    run = functools.partial(train, "td3", Marked, run_dir=tmp_path, collectors=1, **TD3)
    run(steps=90, max_policy_lag=6, callbacks=[kill_and_stop])
    monkeypatch.setattr(collectors, "ProcessWorker", InProcessWorker)
    sampled = run(resume=True).memory.sample_episodes(200)
    assert all(len(set(episode.reward)) == 1 for episode in sampled)
    assert [step for step, _, _ in episodes(tmp_path)][:2] == [10, 20]


def test_a_collector_that_keeps_dying_ends_the_run(tmp_path):
    settings = {**QUIET, "collectors": 1, "env_kwargs": {"fault": "die", "after": 3}}
    with pytest.raises(CollectorError, match=r"collector 0 .* died 4 times in a row.*signal 9"):
        train("a2c", Marked, run_dir=tmp_path, **settings)


def test_an_exception_comes_with_its_traceback(tmp_path):
    settings = {**QUIET, "collectors": 2, "env_kwargs": {"fault": "raise"}}
    with pytest.raises(KeyError, match="gear") as caught:
        train("a2c", Marked, run_dir=tmp_path, **settings)
    trace = str(caught.value.__cause__)
    assert "in collector 0 (copies 0 to 3)" in trace
    assert 'toys.py", line' in trace
    assert 'raise KeyError("gear")' in trace


def test_code_that_travels_by_value_keeps_its_lines_in_a_traceback(tmp_path):
    class Local(Marked):
        def step(self, action):
            return 1 / 0

    with pytest.raises(ZeroDivisionError) as caught:
        train("a2c", Local, run_dir=tmp_path, collectors=1, **QUIET)
    assert "return 1 / 0" in str(caught.value.__cause__)


def test_an_exception_ahead_of_the_learner_does_not_cost_a_checkpoint(tmp_path, in_process):
    fault = {"fault": "raise", "after": 20}
    settings = {**TD3, "collectors": 1, "max_policy_lag": 20, "checkpoint_every": 15}
    with pytest.raises(KeyError, match="gear"):
        train("td3", Marked, run_dir=tmp_path, env_kwargs=fault, **settings)
    assert latest_step(tmp_path) == 15


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"collectors": -1}, "collectors must be at least 0"),
        ({"collectors": 3, "num_envs": 2}, "num_envs must be at least collectors, 3, got 2"),
        ({"collectors": 3, "max_policy_lag": 5}, "max_policy_lag must be at least .* 6, got 5"),
        ({"collectors": 1, "dataset": "rows.npz"}, "leave out collectors"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        train("td3", "Pendulum-v1", run_dir=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_a_factory_that_cannot_be_sent_is_refused(tmp_path):
    lock = threading.Lock()
    with pytest.raises(InputTypeError, match="env or model cannot be sent to another process"):
        train("a2c", lambda: lock and Marked(), run_dir=tmp_path, collectors=1)


def latest_step(run):
    return RunFolder(run).load_latest()["step"]


def command(*flags):
    return subprocess.Popen(
        [sys.executable, "-m", "parl_algos", "train", "a2c", *map(str, flags), "--collectors", "2"],
        env=environment(),
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_to_every_process_saves_the_collectors_place(tmp_path, number, code):
    with command("CartPole-v1", "--run-dir", tmp_path, "--steps", "1e7") as learner:
        while not (tmp_path / "metrics.csv").exists() or len(episodes(tmp_path)) < 3:
            assert learner.poll() is None
            time.sleep(0.1)
        family = psutil.Process(learner.pid).children(recursive=True)
        os.killpg(learner.pid, number)
        for process in family:
            process.send_signal(number)
        errors = learner.communicate(timeout=120)[1]
    assert (learner.returncode, len(family), survivors(family, 0)) == (code, 2, [])
    assert "Traceback" not in errors
    assert "died" not in errors
    assert latest_step(tmp_path) >= episodes(tmp_path)[-1][0]


def test_nothing_outlives_a_learner_that_is_killed(tmp_path):
    flags = "tests.cluster.toys:Marked", "--env-kwargs", '{"fault": "hang"}', "--run-dir", tmp_path
    with command(*flags) as learner:
        hanging = (line for line in learner.stderr if "hanging" in line)
        assert next(hanging) and next(hanging)
        family = psutil.Process(learner.pid).children(recursive=True)
        learner.kill()
    assert (len(family), survivors(family)) == (4, [])
