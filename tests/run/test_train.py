import csv
import errno
import functools
import json
import pickle
import struct

import paddle
import pytest
from gymnasium import spaces
from tensorboardX.proto.event_pb2 import Event

import parl_algos
from parl_algos.errors import DamagedFileError, InputError, NonFiniteError, UserError
from parl_algos.models import ActorCritic
from parl_algos.run import Callback
from parl_algos.run.store.folder import RunFolder
from tests.kernels.conftest import HAS_OPERATORS
from tests.tasks import (
    ACTION_SPACES,
    Counter,
    Crash,
    Cue,
    Jobs,
    Match,
    Nested,
    Reach,
    assert_same_state,
    crash_at,
    same_weights,
    train,
)

PPO = {"num_envs": 2, "rollout_steps": 12, "batch_size": 8, "epochs": 2}
SMALL = {"hidden_sizes": 16, "warmup_steps": 50, "batch_size": 8, "memory_size": 120}


def curve(run_dir, name="metrics.csv"):
    with open(run_dir / name) as file:
        return [{k: v for k, v in row.items() if k != "seconds"} for row in csv.DictReader(file)]


def events(run_dir):
    data, found = next(run_dir.glob("events.*")).read_bytes(), []
    while data:
        size = struct.unpack_from("<Q", data)[0]
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        found += [(event.step, value.tag) for value in event.summary.value]
    return found


def files(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


class WithDropout(ActorCritic):
    def __init__(self, observation_space, action_space):
        super().__init__(observation_space, action_space, seed=0)
        self.actor = paddle.nn.Sequential(
            paddle.nn.Linear(4, 4), paddle.nn.Dropout(0.3), self.actor
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("a2c", "CartPole-v1", {"num_envs": 2, "eval_every": 70, "eval_episodes": 2}),
        ("a2c", "CartPole-v1", {"num_envs": 2, "model": WithDropout}),
        ("a2c", "CartPole-v1", {"num_envs": 2, "recurrent": True}),
        ("a2c", "Pendulum-v1", {"num_envs": 2}),
        ("reinforce", "CartPole-v1", {"num_envs": 3, "episodes_per_update": 2, "recurrent": True}),
        ("ppo", "CartPole-v1", {**PPO, "eval_every": 70, "eval_episodes": 2, "target_kl": 0.001}),
        ("ppo", "CartPole-v1", {**PPO, "model": WithDropout}),
        ("ppo", Nested, {**PPO, "recurrent": True, "recompute_advantages": True}),
        ("ppo", functools.partial(Jobs, "method"), {**PPO, "collectors": 2}),
        ("ppo", functools.partial(Match, ACTION_SPACES["dict"], masked=True), PPO),
        ("reinforce", Jobs, {"action_masks": True, "num_envs": 3, "recurrent": True}),
        ("reinforce", functools.partial(Match, ACTION_SPACES["dict"]), {"episodes_per_update": 9}),
        ("reinforce", Nested, {"baseline": True, "normalize_reward": True}),
        ("ddpg", "Pendulum-v1", {**SMALL, "noise": "ou", "noise_epsilon": 0.5}),
        ("td3", Nested, {**SMALL, "num_envs": 3, "n_step": 3, "priority_exponent": 0.6}),
        ("td3", "HalfCheetah-v5", {**SMALL, "normalize_obs": True, "normalize_reward": True}),
        ("sac", "Pendulum-v1", {**SMALL, "n_step": 2, "priority_exponent": 0.6}),
        ("dqn", "CartPole-v1", {**SMALL, "target_every": 7, "priority_exponent": 0.6}),
        ("dqn", functools.partial(Jobs, "obs", 3), {**SMALL, "collectors": 2, "double_q": False}),
        ("sac", Reach, {**SMALL, "her_goals": 4, "n_step": 2, "num_envs": 2, "collectors": 1}),
        ("ddpg", Reach, {**SMALL, "her_goals": 1, "subprocesses": True}),
        ("td3", "Pendulum-v1", {"warmup_steps": 130, "threads": 2}),  # Large enough for kernels.
    ],
)
def test_a_crashed_run_resumes_to_the_bits_of_an_unbroken_one(tmp_path, algo, env, settings):
    if env == "HalfCheetah-v5":
        pytest.importorskip("mujoco")
    settings = {"steps": 240, "checkpoint_every": 75, "seed": 3, **settings}
    first = train(algo, env, tmp_path / "whole", **settings)
    with pytest.raises(Crash):
        train(algo, env, tmp_path / "broken", callbacks=[crash_at(200)], **settings)
    paddle.randn([3])  # Neither other layers nor other draws may matter.
    second = train(algo, env, tmp_path / "broken", resume=True, **settings)
    whole, broken = (RunFolder(tmp_path / name).load_latest() for name in ("whole", "broken"))
    for state, agent in [(whole, first), (broken, second)]:  # A load may move rows about.
        state.update(seconds=0, parts=None, memory=agent.memory and agent.memory.sample(999))
    assert_same_state(whole, broken)
    for name in ("metrics.csv", "evaluations.csv"):
        assert curve(tmp_path / "whole", name) == curve(tmp_path / "broken", name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("a2c", "pong", {"num_envs": 2, "steps": 30}),
        ("ppo", "pong", {**PPO, "steps": 24, "epochs": 1}),
        ("dqn", "pong", {**SMALL, "num_envs": 2, "steps": 70}),
        ("td3", "Pendulum-v1", {**SMALL, "steps": 70}),
    ],
)
def test_one_seed_gives_the_same_weights_and_another_does_not(tmp_path, algo, env, settings):
    first, again, other = (
        train(algo, env, tmp_path / str(i), seed=seed, **settings).get_weights()
        for i, seed in enumerate([0, 0, 1])
    )
    assert same_weights(first, again)
    assert not same_weights(first, other)


def test_atari_resumes_with_new_games_and_says_so(tmp_path, caplog):
    train("a2c", "Pong", tmp_path, num_envs=2, steps=10)
    train("a2c", "PongNoFrameskip-v4", tmp_path, resume=True, steps=20)
    assert "episodes start anew" in caplog.text
    assert list(RunFolder(tmp_path).numbered()) == [20, 10]
    with pytest.raises(InputError, match="cannot change env"):
        train("a2c", "ALE/Pong-v5", tmp_path, resume=True)


def test_the_run_folder(tmp_path):
    agent = train("a2c", "CartPole-v1", tmp_path, steps=2010, eval_every=500, checkpoint_every=1000)
    names = sorted(path.name for path in (tmp_path / "checkpoints").iterdir())
    assert names == [
        "best.safetensors",
        "step-000000002000.safetensors",
        "step-000000002040.safetensors",
    ]
    steps = [int(row["step"]) for row in curve(tmp_path)]
    assert len(steps) > 20
    assert steps == sorted(set(steps))
    assert all(
        float(row["episode_return"]) == int(row["episode_length"]) for row in curve(tmp_path)
    )
    tags = {"episode/return", "loss/total_loss", "speed/steps_per_second", "eval/mean_return"}
    assert {(2000, tag) for tag in tags} <= set(events(tmp_path))
    evaluations = curve(tmp_path, "evaluations.csv")
    assert [row["step"] for row in evaluations] == ["520", "1000", "1520", "2000", "2040"]
    assert RunFolder(tmp_path).load_best()["mean_return"] == max(
        float(r["mean_return"]) for r in evaluations
    )
    assert str(tmp_path) not in (tmp_path / "config.json").read_text()
    assert_same_state(parl_algos.load(tmp_path).state_dict(), agent.state_dict())


def test_the_best_policy_outlives_worse_ones_and_a_resume(tmp_path):
    options = {"eval_every": 400, "eval_episodes": 3, "hidden_sizes": ()}

    def steer(sign):
        """Set a policy that pushes toward, or away from, the side that the pole falls to."""

        def callback(run):
            weights = {name: 0 * array for name, array in run.agent.get_weights().items()}
            weights["actor.layers.0.weight"][2:, 1] = sign
            run.agent.set_weights(weights)

        return [callback]

    best = train(
        "a2c", "CartPole-v1", tmp_path, steps=400, callbacks=steer(1), **options
    ).get_weights()
    train("a2c", "CartPole-v1", tmp_path, resume=True, steps=1200, callbacks=steer(-1), **options)
    assert not same_weights(parl_algos.load(tmp_path).get_weights(), best)
    assert same_weights(parl_algos.load(tmp_path, checkpoint="best").get_weights(), best)


def test_a_damaged_checkpoint_falls_back_and_the_curve_stays_unbroken(tmp_path, caplog):
    settings = {"steps": 3000, "checkpoint_every": 1000}
    whole = train("a2c", "CartPole-v1", tmp_path, **settings).state_dict()
    rows, scalars = curve(tmp_path), events(tmp_path)
    newest = RunFolder(tmp_path).numbered()[3000]
    data = bytearray(newest.read_bytes())
    data[-20_000] ^= 1
    newest.write_bytes(data)
    for name, torn in [("metrics.csv", b"30"), ("events.out.tfevents.parl-algos", b"\x09" * 30)]:
        with open(tmp_path / name, "ab") as file:
            file.write(torn)
    assert_same_state(train("a2c", "CartPole-v1", tmp_path, resume=True).state_dict(), whole)
    assert f"{newest.name} is damaged; falling back to" in caplog.text
    assert (curve(tmp_path), events(tmp_path)) == (rows, scalars)


def test_with_no_whole_checkpoint_nothing_is_touched(tmp_path):
    train("a2c", "CartPole-v1", tmp_path, steps=400)
    paths = RunFolder(tmp_path).numbered().values()
    for path in paths:
        path.write_bytes(path.read_bytes()[:100])
    before = files(tmp_path)
    with pytest.raises(DamagedFileError, match="every checkpoint"):
        train("a2c", "CartPole-v1", tmp_path, resume=True, steps=800)
    assert files(tmp_path) == before
    for path in paths:
        path.unlink()
    with pytest.raises(InputError, match="no checkpoint"):
        train("a2c", "CartPole-v1", tmp_path, resume=True, steps=800)
    assert (tmp_path / "metrics.csv").read_bytes() == before[tmp_path / "metrics.csv"]


def test_a_run_that_failed_to_write_its_first_checkpoint_can_resume(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(RunFolder, "save", full)
        train("a2c", "CartPole-v1", tmp_path, steps=80)
    train("a2c", "CartPole-v1", tmp_path, resume=True)
    assert list(RunFolder(tmp_path).numbered()) == [80, 0]


def test_a_failed_evaluation_does_not_cost_the_training(tmp_path):
    class Fragile(Counter):
        def step(self, action):
            if self.total == 4 and trained:
                raise Crash
            return super().step(action)

    trained = []
    options = {"num_envs": 1, "steps": 5, "eval_every": 1000, "callbacks": [trained.append]}
    with pytest.raises(Crash):
        train("a2c", lambda: Fragile([9]), tmp_path, **options)
    assert RunFolder(tmp_path).load_latest()["step"] == 5


def test_a_nan_from_the_environment_leaves_the_last_good_checkpoint(tmp_path):
    options = {
        "num_envs": 1,
        "checkpoint_every": 10,
        "env_kwargs": {"nan_at": 23, "nan_in": "reward"},
    }
    with pytest.raises(NonFiniteError, match=r"at step 22: copy 0, .*reward .* got nan"):
        train("a2c", Counter, tmp_path, **options)
    assert RunFolder(tmp_path).load_latest()["step"] == 20


@pytest.mark.parametrize(
    ("at", "message"), [(15, "step 20: the loss is nan"), (20, "step 20: the tensor .* holds NaN")]
)
def test_nan_weights_never_reach_a_checkpoint(tmp_path, at, message):
    def poison(run):
        if run.step == at:
            run.agent.set_weights({k: v * float("nan") for k, v in run.agent.get_weights().items()})

    with pytest.raises(NonFiniteError, match=message):
        train("a2c", Counter, tmp_path, num_envs=1, checkpoint_every=10, callbacks=[poison])
    assert RunFolder(tmp_path).load_latest()["step"] == 10


def test_a_folder_with_a_run_or_a_writer_is_refused(tmp_path):
    def intrude(run):
        with pytest.raises(InputError, match="another process is training"):
            train("a2c", "CartPole-v1", tmp_path, resume=True)

    train("a2c", "CartPole-v1", tmp_path, steps=40, callbacks=[intrude])
    before = files(tmp_path)
    for settings, message in [
        ({}, "already holds a run.*resume=True"),
        ({"resume": True, "lr": 0.5}, "cannot change lr: .* has 0.0007, got 0.5"),
        ({"resume": True, "model": WithDropout}, "cannot change model"),
        ({"resume": True, "env_kwargs": {"sutton_barto_reward": True}}, "cannot change env_kwargs"),
    ]:
        with pytest.raises(InputError, match=message):
            train("a2c", "CartPole-v1", tmp_path, **settings)
    train("a2c", "CartPole-v1", tmp_path, resume=True)  # It is finished already.
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    ("algo", "env", "settings", "message"),
    [
        ("trpo", "CartPole-v1", {}, "algo must be one of ppo, a2c"),
        ("a2c", "pnog", {}, "no environment or Atari game 'pnog'"),
        ("a2c", "CartPole-v1", {"gama": 0.9}, "Did you mean 'gamma'"),
        ("a2c", "CartPole-v1", {"steps": 0.5}, "steps must be at least 1, got 0.5"),
        ("a2c", "CartPole-v1", {"lr": "fast"}, "lr must be a number, got 'fast'"),
        ("a2c", "CartPole-v1", {"device": "gpu:99"}, "is not there"),
        ("a2c", "CartPole-v1", {"model": "nowhere:Net"}, "cannot be imported"),
        ("a2c", "CartPole-v1", {"model": paddle.nn.ReLU}, r"needs model.policy"),
        ("a2c", "CartPole-v1", {"init_from": "nowhere"}, "holds no run"),
        ("a2c", "CartPole-v1", {"resume": True}, "holds no run"),
        ("a2c", "CartPole-v1", {"callbacks": [3]}, "callbacks"),
        ("a2c", lambda: Counter(action_space=spaces.Text(2)), {}, "MultiBinary or a Box"),
        ("td3", "CartPole-v1", {}, r"Discrete\(2\)\. Use a2c"),
        ("td3", "Pendulum-v1", {"memory_size": 1e13}, "GB"),
        ("td3", "Pendulum-v1", {"dataset": "absent.npz"}, "absent.npz"),
    ],
)
def test_a_mistake_writes_nothing(tmp_path, algo, env, settings, message):
    with pytest.raises(UserError, match=message):
        train(algo, env, tmp_path / "run", **settings)
    assert not list(tmp_path.iterdir())


def test_a_new_total_rescales_the_schedule(tmp_path):
    rates = []

    class Spy(Callback):
        def on_start(self, run):
            optimizer = run.agent.alg.optimizer
            minimize = optimizer.minimize
            optimizer.minimize = lambda loss: (
                rates.append(optimizer.lr * optimizer.lr_factor) or minimize(loss)
            )

    train("a2c", "CartPole-v1", tmp_path, steps=80, lr=0.5, callbacks=[Spy()])
    train("a2c", "CartPole-v1", tmp_path, steps=160, resume=True, callbacks=[Spy()])
    assert rates == [0.5, 0.25, 0.25, 0.125]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_repeats_its_run_however_it_was_saved(tmp_path, encoding):
    first = train(
        "a2c", "CartPole-v1", tmp_path / "a", steps=80, seed=5, lr=0.01, hidden_sizes="8,4"
    )
    text = (tmp_path / "a" / "config.json").read_text().replace("\n", "\r\n")
    (tmp_path / "saved.json").write_bytes(text.encode(encoding))
    again = train("a2c", "CartPole-v1", tmp_path / "b", config=tmp_path / "saved.json")
    assert same_weights(first.get_weights(), again.get_weights())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"lr": 0.1,', "not valid JSON"),
        ("[1]", "one JSON object"),
        ('{"lr": 1, "lr": 2}', "given twice"),
        ('{"gamma": 2}', "c.json: gamma must be"),
        ('{"algo": "td3"}', "it is for td3"),
        ('{"format_version": 3}', "upgrade"),
        ('{"model": "os:abort"}', "nothing is imported because a file says so"),
    ],
)
def test_a_broken_config_is_explained(tmp_path, text, message):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(InputError, match=message):
        train("a2c", "CartPole-v1", tmp_path / "run", config=tmp_path / "c.json")


def test_own_code_must_be_named_again(tmp_path):
    name = "tests.run.test_train:WithDropout"
    agent = train("a2c", "CartPole-v1", tmp_path, steps=40, model=name)
    with pytest.raises(InputError, match=f"Name it again: model='{name}'"):
        parl_algos.load(tmp_path)
    with pytest.raises(InputError, match="another architecture"):
        parl_algos.load(tmp_path, model=ActorCritic)
    assert same_weights(parl_algos.load(tmp_path, name).get_weights(), agent.get_weights())


def test_init_from_takes_weights_and_statistics_but_not_the_step(tmp_path):
    settings = {**SMALL, "normalize_obs": True}
    first = train("td3", "Pendulum-v1", tmp_path / "a", steps=70, **settings)
    train(
        "td3", "Pendulum-v1", tmp_path / "b", steps=1, seed=1, init_from=tmp_path / "a", **settings
    )
    RunFolder(tmp_path / "b").numbered()[1].unlink()
    start = parl_algos.load(tmp_path / "b")
    assert (start.predict([0.5, 0.5, 2]) == first.predict([0.5, 0.5, 2])).all()
    assert same_weights(start.alg.target_model.get_weights(), first.get_weights())
    assert start.steps == 0


def test_runs_get_fresh_folders_and_a_callback_can_stop_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = [
        train("a2c", "CartPole-v1", None, callbacks=[lambda run: run.stop()]).run_dir
        for _ in range(2)
    ]
    assert len(set(folders)) == 2
    assert [(path.parts[0], next(iter(RunFolder(path).numbered()))) for path in folders] == [
        ("runs", 40)
    ] * 2
    assert json.loads((folders[0] / "config.json").read_text())["steps"] == 300_000


def test_a_run_leaves_paddles_generator_as_it_was(tmp_path):
    paddle.seed(7)
    expected = paddle.rand([3]).tolist()
    paddle.seed(7)
    train("a2c", "CartPole-v1", tmp_path, steps=40)
    assert paddle.rand([3]).tolist() == expected


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "steps"), [("a2c", 12_000), ("reinforce", 4000)])
def test_only_the_lstm_remembers_a_cue(tmp_path, algo, steps):
    def accuracy(recurrent):
        agent = train(
            algo, Cue, tmp_path / str(recurrent), steps=steps, recurrent=recurrent, lr=3e-3
        )
        return parl_algos.evaluate(agent, Cue, episodes=400)["mean_return"]

    assert accuracy(True) > 0.9
    assert 0.4 < accuracy(False) < 0.6


@pytest.mark.slow
def test_atari_centres_frames_unless_it_follows_a_run_that_did_not(tmp_path):
    def centres(name, **settings):
        agent = train("a2c", "pong", tmp_path / name, num_envs=2, steps=10, **settings)
        return any(key.endswith("background") for key in agent.get_weights())

    assert centres("new")
    assert not centres("old", center_frames=False)
    config = tmp_path / "old" / "config.json"
    older = {k: v for k, v in json.loads(config.read_text()).items() if k != "center_frames"}
    config.write_text(json.dumps(older))
    assert not centres("repeated", config=config)
    assert not centres("from-old", init_from=tmp_path / "old")
    assert centres("from-new", init_from=tmp_path / "new")


class OrdinaryLayers(ActorCritic):
    def __init__(self, observation_space, action_space):
        super().__init__(observation_space, action_space, seed=0)
        nn = paddle.nn
        hidden = nn.Linear(4, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh()
        self.actor = nn.Sequential(*hidden, nn.Linear(128, 2))


def test_ordinary_layers_learn_the_same_on_the_kernels_and_are_given_back(tmp_path, monkeypatch):
    def is_on_kernels(layer):
        return "parl_algos" in layer(paddle.ones([1, 4])).grad_fn.name()

    def learned(name):
        seen = []

        def watch(run):
            actor = run.agent.alg.model.actor
            if paddle.__version__ >= "3.3":  # An earlier one cannot pickle a parameter.
                actor = pickle.loads(pickle.dumps(actor))
            seen.append(is_on_kernels(actor))

        settings = {"model": OrdinaryLayers, "steps": 120, "callbacks": [watch]}
        agent = train("a2c", "CartPole-v1", tmp_path / name, **settings)
        assert seen == [name == "tuned" and HAS_OPERATORS] * 3
        assert not is_on_kernels(agent.alg.model.actor)
        return agent.get_weights()

    tuned = learned("tuned")
    monkeypatch.setenv("PARL_ALGOS_TUNE", "0")
    for name, value in learned("plain").items():
        assert tuned[name] == pytest.approx(value, abs=1e-5)


def test_a_first_policy_that_does_not_fit_is_refused_with_the_cause(tmp_path):
    first = train("a2c", "CartPole-v1", tmp_path / "first", steps=40)
    with pytest.raises(InputError, match="it is of a2c, whose network is not that of sac"):
        train("sac", "CartPole-v1", tmp_path / "other", init_from=first, steps=1)
    for algo in ("a2c", "ppo"):
        with pytest.raises(InputError, match=r"its observations are Box.*\(4,\).* has Box.*\(6,\)"):
            train(algo, "Acrobot-v1", tmp_path / "other", init_from=first, steps=1)
