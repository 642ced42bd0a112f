"""Turn-based games: transitions, self-play, ratings and opponents."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from PIL import Image

import parl_algos
from parl_algos.cli import main
from parl_algos.data import load_dataset
from parl_algos.env import check_env
from parl_algos.errors import InputError, UserError
from parl_algos.models import BoardEncoder
from parl_algos.run import export
from parl_algos.run.experiments.plot import draw
from parl_algos.run.rating import elo_rating
from parl_algos.run.store.folder import RunFolder
from tests.env.processes import ROOT, environment
from tests.games.toys import KnockOut, Script, Sticks, best_take

TICTACTOE = "classic/tictactoe-v3"
SMALL = {"num_envs": 4, "hidden_sizes": (8,), "eval_episodes": 8, "progress": False}
RAW = {"normalize_obs": False, "normalize_reward": False, "eval_every": 0, **SMALL}
SHORT = {
    "ppo": {"rollout_steps": 8, "batch_size": 16, "epochs": 1, "lr_decay": False},
    "dqn": {"warmup_steps": 32, "batch_size": 8, "epsilon_steps": 99, "lr_decay": False},
}


def transitions(memory):
    rows = memory.sample(400)
    columns = [*rows.obs.T, rows.reward, rows.discount, *rows.next_obs.T]
    return {tuple(row) for row in np.column_stack(columns).tolist()}


@pytest.mark.parametrize("cut", [False, True])
def test_a_transition_runs_to_the_players_next_turn(cut, tmp_path):
    options = {"steps": 40, "warmup_steps": 99, "env_kwargs": {"cut": cut}, **RAW}
    agent = parl_algos.train("dqn", Script, run_dir=tmp_path, **options)
    # The move, the viewer, the reward, the discount, and the next move and viewer.
    assert transitions(agent.memory) == {
        (0, 0, 1, 1, 1, 0),
        (1, 0, 2 + 4, 1, 3, 0),
        (3, 0, 8 + 16, cut, 5, 0),
        (2, 1, 100 + 200, 1, 4, 1),
        (4, 1, 400, cut, 5, 1),
    }
    curve = pd.read_csv(tmp_path / "metrics.csv")
    # What a player got before its first move counts in its score alone.
    assert set(zip(curve["episode_return"], curve["episode_length"], strict=True)) == {
        (31, 3),
        (699, 2),
    }
    assert abs((curve["episode_length"] == 3).mean() - 0.5) < 0.15


def test_mappo_credits_each_turn_likewise(tmp_path):
    returns = []

    class Note(parl_algos.run.Callback):
        def on_start(self, run):
            update = run.agent.alg.update
            run.agent.alg.__class__ = type(
                "Noting",
                (type(run.agent.alg),),
                {"update": lambda _, batch: returns.extend(batch.returns.numpy()) or update(batch)},
            )

    options = {"gamma": 0.5, "gae_lambda": 1, "normalize_values": False, **RAW, "num_envs": 1}
    parl_algos.train(
        "mappo", Script, steps=5, rollout_steps=5, run_dir=tmp_path, callbacks=[Note()], **options
    )
    np.testing.assert_allclose(returns, [1 + 0.5 * 18, 6 + 0.5 * 24, 300 + 0.5 * 400, 24, 400])


def test_three_players_train_under_mappo_and_the_newest_of_equals_is_best(tmp_path):
    options = {"steps": 128, "rollout_steps": 8, "eval_every": 64, "epochs": 1, **SMALL}
    team = parl_algos.train("mappo", KnockOut, run_dir=tmp_path / "three", **options)
    assert team.predict({"c": 1}, action_mask={"c": [1, 0, 0]}) == {"c": 1}
    assert check_env(KnockOut) > 5
    pair = parl_algos.train("mappo", Sticks, run_dir=tmp_path / "two", **options)
    assert RunFolder(pair.run_dir).load_best()["step"] == 128
    scores = parl_algos.evaluate(pair, Sticks, 20, opponent=best_take)
    assert scores["win_rate"] + scores["loss_rate"] == 1


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    options = {
        "steps": 8000,
        "lr": 0.01,
        "eval_every": 4000,
        "snapshot_every": 2000,
        "pool_size": 3,
    }
    options |= {**SMALL, "num_envs": 16, "rollout_steps": 16, "hidden_sizes": (16,)}
    folder = tmp_path_factory.mktemp("sticks")
    return parl_algos.train("ppo", Sticks, run_dir=folder, **options)


def test_self_play_finds_the_winning_rule_and_keeps_a_bounded_pool(trained):
    for sticks in (1, 2, 3, 5, 6, 7):
        assert trained.predict(sticks, action_mask=np.arange(1, 4) <= sticks) == sticks % 4
    state = RunFolder(trained.run_dir).load_latest()
    steps = [each["step"] for each in state["feed"]["pool"]["snapshots"]]
    assert len(steps) == 4
    assert (steps[0], steps[-1]) == (0, state["step"])
    table = pd.read_csv(trained.run_dir / "evaluations.csv")
    assert np.allclose(table["win_rate"] + table["draw_rate"] + table["loss_rate"], 1)
    assert table["elo"].iloc[-1] > 150
    assert RunFolder(trained.run_dir).load_best()["scores"]["elo"] == table["elo"].max()
    titles = [axes.get_ylabel() for axes in draw(trained.run_dir, None, "step", None).axes]
    assert titles == ["win_rate", "draw_rate", "loss_rate", "elo"]


def test_a_rating_is_elos():
    # With the further draw, 75.5 points in 101 games.
    assert elo_rating([100], [0.75], 100) == pytest.approx(
        100 + 400 * np.log10(75.5 / 25.5), abs=0.1
    )
    assert elo_rating([0, 400], [10 / 11, 0.5], 1000) == pytest.approx(400, abs=0.1)
    assert elo_rating([0], [1.0], 48) == pytest.approx(400 * np.log10(97), abs=0.1)


class ByRule:
    def predict(self, obs):
        return best_take(obs, None)


def test_the_result_is_the_agents_own_from_both_seats():
    class First:
        def predict(self, obs):
            return 0

    scores = parl_algos.evaluate(First(), Script, 10, num_envs=3, opponent=lambda obs, mask: 1)
    assert sorted(scores["returns"]) == [31] * 5 + [699] * 5
    assert (scores["win_rate"], scores["draw_rate"], scores["loss_rate"]) == (0.5, 0, 0.5)
    ends_at_once = {"turns": "b", "pay_b": [-1], "pay_a": [1]}
    scores = parl_algos.evaluate(First(), Script, 10, env_kwargs=ends_at_once)
    assert (
        sorted(zip(scores["returns"], scores["lengths"], strict=True))
        == [(-1, 1)] * 5 + [(1, 0)] * 5
    )
    assert parl_algos.evaluate(ByRule(), Sticks(), 200)["win_rate"] > 0.9


def test_any_two_policies_meet_and_the_game_is_recorded(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    export(trained, "p.safetensors")
    command = ["eval", str(trained.run_dir), "--env", "tests.games.toys:Sticks", "--json"]
    for opponent in ("random", "p.safetensors", str(trained.run_dir), "tests.games.toys:best_take"):
        assert main([*command, "--opponent", opponent, "--episodes", "100"]) == 0
        win_rate = json.loads(capsys.readouterr().out)["win_rate"]
        assert win_rate > 0.7 if opponent == "random" else 0.25 < win_rate < 0.65

    class Zero:
        def predict(self, obs):
            return 0

    parl_algos.evaluate(Zero(), Script, 2, video="game.gif", record="game.npz")
    assert Image.open("game.gif").n_frames == 6
    assert load_dataset("game.npz").reward.tolist() == [1, 6, 24, 300, 400]


@pytest.mark.slow
@pytest.mark.parametrize("algo", SHORT)
@pytest.mark.parametrize("recurrent", [False, True])
def test_a_resumed_run_is_the_unbroken_one(algo, recurrent, tmp_path):
    options = {"snapshot_every": 32, "pool_size": 2, "recurrent": recurrent, **SHORT[algo], **RAW}
    whole = parl_algos.train(algo, Sticks, steps=256, run_dir=tmp_path / "whole", **options)
    parl_algos.train(algo, Sticks, steps=128, run_dir=tmp_path / "cut", **options)
    cut = parl_algos.train(
        algo, Sticks, steps=256, run_dir=tmp_path / "cut", resume=True, **options
    )
    np.testing.assert_equal(cut.state_dict(), whole.state_dict())


KILLED = f"""
import os, signal, sys, parl_algos
def kill(run):
    if sys.argv[2] == "kill" and run.step >= 1400:
        os.kill(os.getpid(), signal.SIGKILL)
options = dict(steps=2048, num_envs=8, checkpoint_every=512, eval_every=1024, snapshot_every=600)
options |= dict(resume="auto", callbacks=[kill], eval_episodes=8, board_channels=4)
parl_algos.train("ppo", {TICTACTOE!r}, run_dir=sys.argv[1], **options)
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")
def test_a_killed_run_resumes_with_its_pool_and_its_export_plays_a_game(tmp_path):
    def train(name, fate):
        command = [sys.executable, "-c", KILLED, tmp_path / name, fate]
        return subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True).returncode

    assert [train("whole", ""), train("cut", "kill"), train("cut", "")] == [0, -signal.SIGKILL, 0]
    whole, cut = (RunFolder(tmp_path / name).load_latest() for name in ("whole", "cut"))
    for key in ("agent", "feed"):
        np.testing.assert_equal(cut[key], whole[key])
    ratings = [pd.read_csv(tmp_path / name / "evaluations.csv")["elo"] for name in ("whole", "cut")]
    assert ratings[0].equals(ratings[1])

    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("paddle2onnx")
    agent = parl_algos.load(tmp_path / "cut")
    session = onnxruntime.InferenceSession(export(agent, tmp_path / "p.onnx")[0])
    game = pytest.importorskip("pettingzoo").make("aec", TICTACTOE)
    game.reset()
    moves = 0
    while not any(game.terminations.values()):
        obs = game.observe(game.agent_selection)
        inputs = {f"obs.{key}": part[None].astype(np.float32) for key, part in obs.items()}
        (move,) = session.run(None, {**inputs, "action_mask": obs["action_mask"][None] > 0})[0]
        assert move == agent.predict(obs)
        game.step(move)
        moves += 1
    assert moves >= 5


@pytest.mark.parametrize(
    ("shape", "size"),
    [((6, 7, 2), 4 * 5), ((2, 6, 7), 4 * 5), ((8, 8, 111), 6 * 6), ((3, 3), 1), ((3, 3, 3), 1)],
)
def test_a_board_gets_convolutions(shape, size):
    import paddle

    encoder = BoardEncoder(spaces.Tuple([spaces.Box(0, 1, shape, np.int8), spaces.Discrete(3)]), 2)
    assert encoder.size == 4 * size + 3
    assert encoder((paddle.ones([5, *shape]), paddle.zeros([5], "int64"))).shape == [
        5,
        encoder.size,
    ]


def changed(**methods):
    return type("Changed", (Sticks,), methods)


def then(change):
    def move(self, mover, taken):
        Sticks.move(self, mover, taken)
        change(self)

    return changed(move=move)


class PaysTwice(Script):
    def step(self, action):
        super().step(action)
        self._accumulate_rewards()


class NeverLeaves(KnockOut):
    def _was_dead_step(self, action):
        pass


@pytest.mark.parametrize(
    ("algo", "game", "options", "message"),
    [
        (
            "ppo",
            then(lambda game: setattr(game, "agent_selection", "z")),
            {},
            "agent_selection must",
        ),
        ("ppo", then(lambda game: game.terminations.clear()), {}, "terminations .* lack"),
        ("ppo", then(lambda game: game.rewards.update(a=np.nan)), {}, "reward must be a finite"),
        ("ppo", PaysTwice, {}, r"protocol: .* but last\(\) says"),
        ("mappo", NeverLeaves, {}, r"'c' has ended, and step\(None\) does not remove it"),
        ("dqn", changed(action_mask=lambda *_: np.zeros(3)), {}, "'b', who has no legal move"),
        ("mappo", changed(action_mask=lambda *_: np.zeros(3)), {}, r"no legal action for .*'b'"),
        ("ppo", KnockOut, {}, "Use mappo"),
        ("a2c", Sticks, {}, "under ppo or dqn"),
        ("ppo", Sticks, {"subprocesses": True}, "cannot serve self-play"),
        ("ppo", "CartPole-v1", {"pool_size": 3}, "is for self-play"),
        ("ppo", "CartPole-v1", {"maximize": "elo"}, "is for self-play"),
    ],
)
def test_what_cannot_work_has_a_short_error(algo, game, options, message, tmp_path):
    with pytest.raises((UserError, FloatingPointError), match=message):
        parl_algos.train(algo, game, run_dir=tmp_path, steps=64, **options, **SMALL)


def test_a_bad_opponent_is_named(trained, tmp_path):
    class Timid:
        def predict(self, obs):
            return 1

    def greedy(sticks, action_mask):
        return 3

    with pytest.raises(InputError, match=r"opponent .*greedy, as ., made the illegal move 3"):
        parl_algos.evaluate(Timid(), Sticks, 50, opponent=greedy)
    with pytest.raises(InputError, match="illegal move None"):
        parl_algos.evaluate(trained, Sticks, opponent=lambda obs, mask: None)
    other = parl_algos.train("ppo", "CartPole-v1", steps=1, run_dir=tmp_path, **RAW)
    with pytest.raises(InputError, match="the opponent does not fit this game"):
        parl_algos.evaluate(trained, Sticks, opponent=other)
    with pytest.raises(InputError, match="opponent is for a turn-based game"):
        parl_algos.evaluate(other, "CartPole-v1", opponent="random")
    for no_rule in (Sticks, "tests.games.toys:Sticks", lambda obs: 1):
        with pytest.raises(TypeError, match=r"must be a function of \(obs, action_mask\)"):
            parl_algos.evaluate(trained, Sticks, opponent=no_rule)
    assert parl_algos.evaluate(trained, Sticks, opponent=trained.predict) == parl_algos.evaluate(
        trained, Sticks, opponent=trained, deterministic=True
    )
    with pytest.raises(InputError, match="the opponent cannot be loaded"):
        parl_algos.evaluate(trained, Sticks, opponent="randmo")
