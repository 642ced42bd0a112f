"""``Learner``: ask and tell, from a loop of one's own."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import parl_algos
from parl_algos import Learner
from parl_algos.algorithms import A2C, Update
from parl_algos.errors import InputError, UserError
from parl_algos.run import A2CRecipe
from parl_algos.run.store.folder import RunFolder
from tests.env.processes import ROOT, environment

READING = spaces.Box(-np.inf, np.inf, (1,))
VALVE = spaces.Box(100, 200, (1,))
CHOICE = spaces.Discrete(3, start=1)
RAW = {"progress": False, "normalize_obs": False, "normalize_reward": False, "hidden_sizes": (4,)}
ONLY_REMEMBERS = {"warmup_steps": 10**6, **RAW}


def rewards_by_trace(memory):
    rows = memory.sample(2000, n_step=50, gamma=1.0)
    return sorted(set(rows.reward.tolist()))


@pytest.mark.parametrize("lanes", [1, 2])
def test_no_return_crosses_streams_or_a_dropped_decision(lanes, tmp_path):
    """All observations are equal, so nothing but the bookkeeping keeps traces apart."""
    options = {"run_dir": tmp_path, "num_envs": lanes, **ONLY_REMEMBERS}
    with Learner("dqn", READING, CHOICE, **options) as learner:
        a = [learner.ask([0], stream="a").id for _ in range(4)]
        b = [learner.ask([0], stream="b").id for _ in range(2)]
        learner.tell(a[1], 2, [0])
        learner.tell(a[3], 8, [0])
        assert learner.steps == 0
        learner.tell(a[0], 1, [0])
        assert learner.steps == 2
        learner.tell(b[0], 100, [0])
        learner.drop(a[2])
        learner.tell(b[1], 200, [0], terminated=True)
        assert learner.steps == 5
    first_of_b = 300 if lanes == 2 else 100  # A shared writer cuts b's trace, and joins none.
    expected = sorted([1 + 2, 2, 8, first_of_b, 200])
    assert rewards_by_trace(learner.agent.memory) == expected
    with Learner("dqn", READING, CHOICE, run_dir=tmp_path, resume=True, progress=False) as again:
        assert rewards_by_trace(again.agent.memory) == expected


class Spy(A2C):
    def update(self, batch):
        self.returns = dict(zip(batch.obs.numpy().ravel(), batch.returns.numpy(), strict=True))
        return Update({})


@dataclass(frozen=True, kw_only=True)
class SpyRecipe(A2CRecipe):
    def build_algorithm(self, model, rng):
        last = model.critic.layers[-1]
        last.weight.set_value(np.zeros(last.weight.shape, np.float32))
        last.bias.set_value(np.float32([8]))
        return Spy(model, 0.5)


def test_a_rollouts_returns_follow_each_stream(tmp_path):
    options = {"rollout_steps": 6, "gamma": 0.5, "gae_lambda": 1.0, "run_dir": tmp_path, **RAW}
    with Learner(SpyRecipe, READING, CHOICE, **options) as learner:
        ids = {x: learner.ask([x], stream=x // 10).id for x in (0, 10, 1, 11, 2, 3, 15)}
        learner.drop(ids[2])
        for x in (15, 3, 11, 1, 10):
            learner.tell(ids[x], x, [x + 1], terminated=x == 3)
        learner.tell(ids[0], 0, [1])
    # Each value is 8. Step 1 is cut by the drop, and 11 by the jump to 15.
    expected = {0: 0.5 * 5, 1: 1 + 4, 3: 3, 10: 10 + 0.5 * 15, 11: 11 + 4, 15: 15 + 4}
    assert learner.agent.alg.returns == expected


def test_actions_are_in_the_plants_units_and_the_memorys_in_the_policys(tmp_path):
    with Learner("sac", READING, VALVE, run_dir=tmp_path, **ONLY_REMEMBERS) as learner:
        obs = np.zeros(1, np.float32)
        decision = learner.ask(obs)
        watts = decision.action.copy()
        obs[:] = decision.action[:] = 7  # The plant reuses its buffers.
        learner.tell(decision.id, 1.0, obs)
    row = learner.agent.memory.sample(1)
    assert watts in VALVE
    np.testing.assert_allclose(150 + 50 * row.action[0], watts, rtol=1e-6)
    assert (row.obs.item(), row.next_obs.item()) == (0, 7)


def test_a_target_gets_the_mask_of_the_next_ask(tmp_path):
    with Learner("dqn", READING, CHOICE, run_dir=tmp_path, **ONLY_REMEMBERS) as learner:
        first = learner.ask([0], [0, 1, 0])
        learner.tell(first.id, 1, [1])
        second = learner.ask([1], [0, 0, 1])
        learner.ask([5], [1, 0, 0])
        learner.tell(second.id, 2, [2], truncated=True)
        with pytest.raises(InputError, match="give action_mask with each ask"):
            learner.ask([0])
    assert (first.action, second.action) == (2, 3)
    rows = learner.agent.memory.sample(50)
    masks = dict(zip(rows.reward, rows.extras["next_action_mask"].tolist(), strict=True))
    assert masks == {1: [False, False, True], 2: [True, True, True]}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda learner: learner.tell(0, 1.0, [0]), "no decision with the id 0 is open"),
        (lambda learner: learner.tell(9, 1.0, [0]), "no decision with the id 9 is open"),
        (lambda learner: learner.drop("1"), "id must be the id of a decision"),
        (lambda learner: learner.tell(1, np.nan, [0]), "reward must be a finite number"),
        (lambda learner: learner.tell(1, [1, 2], [0]), "reward must be a finite number"),
        (lambda learner: learner.tell(1, 1.0, [np.inf]), r"next_obs\[0\] must be finite"),
        (lambda learner: learner.tell(1, 1.0, [0, 0]), r"next_obs must have the shape \(1,\)"),
        (lambda learner: learner.tell(1, 1.0, [0], "no"), "terminated must be True or False"),
        (lambda learner: learner.tell(1, 1.0, [0], True, info=3), "info must be a dict"),
        (lambda learner: learner.tell(1, 1.0, [0], True, info={"is_success": "yes"}), "true, fa"),
        (lambda learner: learner.ask([np.nan]), r"obs\[0\] must be finite"),
        (lambda learner: learner.ask([0], [0, 0, 0]), "no legal action"),
        (lambda learner: learner.ask([0], stream=1.5), "stream must be a whole number or a"),
    ],
)
def test_a_bad_call_changes_nothing(call, message, tmp_path):
    def play(folder, bad_call):
        with Learner("a2c", READING, CHOICE, run_dir=folder, rollout_steps=3, **RAW) as learner:
            learner.tell(learner.ask([0]).id, 1.0, [1])
            waiting = learner.ask([1])
            if bad_call:
                with pytest.raises(UserError, match=message):
                    bad_call(learner)
            learner.tell(waiting.id, 1.0, [2])
            learner.tell(learner.ask([2]).id, 1.0, [3])
        return learner.agent.state_dict()

    np.testing.assert_equal(play(tmp_path / "bad", call), play(tmp_path / "good", None))


def test_ask_refuses_past_the_limit_until_the_oldest_is_closed(tmp_path):
    with Learner("ppo", READING, CHOICE, run_dir=tmp_path, max_open=3, **RAW) as learner:
        ids = [learner.ask([0]).id for _ in range(3)]
        learner.tell(ids[1], 0, [0])
        with pytest.raises(InputError, match=r"max_open=3. .* the oldest are \[0, 2\]"):
            learner.ask([0])
        learner.drop(ids[0])
        assert learner.ask([0]).id == 3
    with pytest.raises(InputError, match="closed"):
        learner.ask([0])


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_each_stream_has_a_recurrent_state_of_its_own(algo, tmp_path):
    options = {"recurrent": True, "lstm_size": 4, "num_envs": 2, "steps": 1, **RAW}
    with Learner(algo, READING, VALVE, run_dir=tmp_path, **options) as learner:
        learner.tell(learner.ask([0]).id, 0, [0], True)
        assert learner.finished
        state = None
        for x in (1, 2, 3):
            learner.ask([-9], stream=1)
            decision = learner.ask([x])
            expected, state = learner.agent.predict([x], state)
            np.testing.assert_allclose(decision.action, expected, rtol=1e-6)
        late = learner.ask([4])
        with pytest.raises(InputError, match="ask with episode_start=True"):
            learner.tell(decision.id, 0, [0], True)
        fresh = learner.ask([5], episode_start=True)
        np.testing.assert_allclose(fresh.action, learner.agent.predict([5])[0], rtol=1e-6)
        learner.tell(late.id, 0, [0], True)


SMALL = {
    "ppo": {"rollout_steps": 32, "batch_size": 16, "epochs": 1, "recurrent": True},
    "impala": {"rollout_steps": 8},
    "reinforce": {},
    "dqn": {"batch_size": 8, "recurrent": True},
    "td3": {"batch_size": 8, "noise": "ou"},
}


@pytest.mark.parametrize("algo", SMALL)
def test_threads_leave_an_ordinary_run(algo, tmp_path):
    def plant(stream):
        for step in range(40):
            decision = learner.ask([step % 10], stream=stream)
            ends = step % 10 == 9
            learner.tell(decision.id, stream, [step % 10 + 1], ends, info={"cost": stream})

    actions = CHOICE if algo == "dqn" else VALVE
    options = {
        "num_envs": 4,
        "steps": 160,
        "log_info": ["cost"],
        "hidden_sizes": (4,),
        **SMALL[algo],
    }
    with Learner(algo, READING, actions, run_dir=tmp_path, progress=False, **options) as learner:
        first = learner.agent.get_weights()
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(plant, range(4)))
        assert learner.finished
    curve = pd.read_csv(tmp_path / "metrics.csv")
    assert sorted(curve["episode_return"]) == [0] * 4 + [10] * 4 + [20] * 4 + [30] * 4
    assert (curve["episode_return"] == 10 * curve["info/cost"]).all()
    weights = parl_algos.load(tmp_path).get_weights()
    np.testing.assert_equal(weights, learner.agent.get_weights())
    assert any((weights[name] != first[name]).any() for name in first)


KILLED = """
import os, signal, sys
from tests.run.test_learner import *
learner = Learner(sys.argv[1], READING, VALVE, run_dir=sys.argv[2], **RAW)
for x in range(5):
    learner.tell(learner.ask([x]).id, 1.0, [x + 1])
held = learner.ask([5]), learner.ask([6])
learner.save()
learner.tell(held[0].id, 1.0, [6])
print(learner.ask([7]).id, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")
@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_after_a_kill_open_decisions_can_be_told_and_block_nothing(algo, tmp_path):
    command = [sys.executable, "-c", KILLED, algo, tmp_path]
    done = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert done.returncode == -signal.SIGKILL, done.stderr
    with Learner(algo, READING, VALVE, run_dir=tmp_path, resume="auto", **RAW) as learner:
        assert (learner.steps, learner.open_decisions) == (5, [5, 6])
        fresh = [learner.ask([0]).id for _ in range(3)]
        with pytest.raises(InputError, match="after the last checkpoint"):
            learner.tell(int(done.stdout), 1.0, [8])
        learner.tell(fresh[0], 1.0, [1])
        learner.tell(6, 1.0, [7])
        assert learner.steps == 7


def test_decisions_are_saved_by_the_clock_before_any_result(tmp_path):
    with Learner("ppo", READING, VALVE, run_dir=tmp_path, checkpoint_seconds=0, **RAW) as learner:
        learner.ask([3])
        (waiting,) = RunFolder(tmp_path).load_latest()["feed"]["streams"]["waiting"]
    assert waiting["obs"][0].item() == 3


def test_an_error_in_the_users_loop_saves_and_a_run_can_start_from_it(tmp_path):
    with (
        pytest.raises(ZeroDivisionError),
        Learner("ppo", READING, VALVE, run_dir=tmp_path / "a", **RAW) as first,
    ):
        first.tell(first.ask([0]).id, 1.0, [1])
        waiting = first.ask([1])
        1 / 0  # noqa: B018
    with Learner("ppo", READING, VALVE, run_dir=tmp_path / "a", resume=True, **RAW) as again:
        assert (again.steps, again.open_decisions) == (1, [waiting.id])
    options = {"run_dir": tmp_path / "b", "init_from": tmp_path / "a", "seed": 1, **RAW}
    with Learner("ppo", READING, VALVE, **options) as other:
        np.testing.assert_equal(other.agent.get_weights(), first.agent.get_weights())


@pytest.mark.parametrize(
    ("algo", "options", "message"),
    [
        ("sac", {"her_goals": 4}, "needs an environment that computes rewards"),
        ("sac", {"dataset": "logs.npz"}, "pass that run as init_from"),
        ("sac", {"collectors": 2}, "collectors is for copies"),
        ("sac", {"eval_every": 100}, "eval_env"),
        ("mappo", {}, "several agents"),
        ("dqn", {}, "Discrete"),
    ],
)
def test_what_needs_an_environment_is_refused(algo, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        Learner(algo, READING, VALVE, run_dir=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "task", "steps", "goal"),
    [("ppo", "CartPole-v1", 60_000, 400), ("sac", "Pendulum-v1", 7000, -400)],
)
def test_late_results_in_any_order_are_learned_from(algo, task, steps, goal, tmp_path):
    from benchmarks.own_task import learn_late

    agent = learn_late(algo, gymnasium.make(task), tmp_path, steps=steps, seed=0)
    assert parl_algos.evaluate(agent, task, 10)["mean_return"] > goal


def episode_rows(folder):
    return pd.read_csv(folder / "metrics.csv")[["episode_return", "episode_length"]].values.tolist()


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_episodes_that_waited_through_a_restart_get_their_rows(algo, tmp_path):
    options = {"run_dir": tmp_path, "resume": "auto", **RAW}
    with Learner(algo, READING, CHOICE, **options) as learner:
        learner.tell(learner.ask([0]).id, 1, [0])
        forgotten = learner.ask([0]).id
        for reward in (2, 4, 8, 16, 32, 64):
            learner.tell(learner.ask([0]).id, reward, [0], terminated=reward in (2, 8, 32))
    with Learner(algo, READING, CHOICE, **options) as learner:
        learner.tell(forgotten, 1000, [0])
        learner.tell(learner.ask([0]).id, 128, [0], terminated=True)
        assert learner.steps == 9
    assert episode_rows(tmp_path) == [[1 + 2, 2], [4 + 8, 2], [16 + 32, 2], [64 + 128, 2]]


def test_an_episode_adds_up_though_each_decision_has_a_process_of_its_own(tmp_path):
    for day in range(4):
        with Learner("dqn", READING, CHOICE, run_dir=tmp_path, resume="auto", **RAW) as learner:
            for yesterday in learner.open_decisions:
                learner.tell(yesterday, 10**day, [day], truncated=day == 3)
            learner.ask([day])
    assert episode_rows(tmp_path) == [[1110, 3]]


def test_a_decision_that_holds_up_many_results_is_named_once(tmp_path, caplog):
    with Learner("dqn", READING, CHOICE, run_dir=tmp_path, **ONLY_REMEMBERS) as learner:
        slow = [learner.ask([0], stream="slow").id for _ in range(250)]
        learner.tell(slow[1], 1, [0])
        assert not caplog.messages
        for id in slow[2:]:
            learner.tell(id, 1, [0])
    (message,) = caplog.messages
    assert "stream 'slow' wait for decision 0" in message


def test_train_and_a_learner_refuse_each_others_runs_though_the_task_is_the_same(tmp_path):
    env = gymnasium.make("CartPole-v1")
    both_spaces = env.observation_space, env.action_space
    again = {"resume": True, "same_task": True, "progress": False}
    Learner("a2c", *both_spaces, run_dir=tmp_path / "asked", progress=False).close()
    with pytest.raises(InputError, match=r"made by a Learner.*init_from"):
        parl_algos.train("a2c", "CartPole-v1", run_dir=tmp_path / "asked", **again)

    played = {"run_dir": tmp_path / "played", "eval_every": 0}
    parl_algos.train("a2c", "CartPole-v1", steps=40, progress=False, **played)
    with pytest.raises(InputError, match=r"made by train.*init_from"):
        Learner("a2c", *both_spaces, **played, **again)
