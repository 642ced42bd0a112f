"""With default settings, a task is learned whatever its units."""

import json

import gymnasium
import numpy as np
import paddle
import pytest
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.wrappers import TransformReward
from numpy.testing import assert_allclose, assert_array_equal

import parl_algos
from parl_algos.agents import PolicyAgent, ReplayAgent
from parl_algos.algorithms import DDPG, DQN, PPO, TD3
from parl_algos.cli import main
from parl_algos.errors import InputError
from parl_algos.models import ActorCritic, ActorQCritic, ObservationEncoder, QNetwork
from parl_algos.run import Callback, export
from tests.algorithms_in_small import ALGORITHMS, small_run
from tests.run.thermostat import LARGE, SMALL, Thermostat, Units, task_for

QUIET = {"progress": False, "eval_every": 0}
UNBOUNDED = spaces.Box(-np.inf, np.inf, (1,))


class Spy(Callback):
    """Records what each encoder is given, and each update's losses."""

    def __init__(self):
        self.inputs, self.losses = [], []

    def on_start(self, run):
        for layer in run.agent.alg.model.sublayers():
            if isinstance(layer, ObservationEncoder):
                layer.register_forward_pre_hook(self.record)

    def record(self, layer, inputs):
        (obs,) = inputs
        parts = obs.values() if isinstance(obs, dict) else [obs]
        self.inputs += [part.numpy().ravel() for part in parts]

    def on_update(self, run):
        self.losses += run.losses.values()


def random_units(rng):
    scale = 10 ** rng.uniform(-9, 9, 2)
    shift = scale * rng.choice([-1, 1], 2) * 10 ** rng.uniform(0, 7, 2)
    width = 10 ** rng.uniform(-4, 4)
    low = width * rng.uniform(-3, 3)
    return Units(shift.tolist(), scale.tolist(), 10 ** rng.uniform(-9, 9), (low, low + width))


@pytest.mark.slow
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_units_change_neither_the_networks_inputs_nor_the_losses(algo, tmp_path):
    def watch(units, folder):
        spy = Spy()
        task = task_for(algo, units, folder, "float64")
        settings = {**small_run(algo, tmp_path)[1], **task, **QUIET, "steps": 40}
        parl_algos.train(algo, run_dir=folder / "run", callbacks=[spy], **settings)
        return np.concatenate(spy.inputs), spy.losses

    plain_inputs, plain_losses = watch(Units(), tmp_path / "plain")
    assert plain_inputs.std() > 0.3 and any(plain_losses)
    rng = np.random.default_rng(ALGORITHMS.index(algo))
    for trial in range(2):
        inputs, losses = watch(random_units(rng), tmp_path / str(trial))
        assert_allclose(inputs, plain_inputs, atol=1e-4)
        assert_allclose(losses, plain_losses, rtol=1e-2, atol=1e-3)


STEPS_TO_LEARN = {
    **dict.fromkeys(["ppo", "mappo", "reinforce"], 10_000),
    **dict.fromkeys(["a2c", "impala"], 20_000),
    **dict.fromkeys(["ddpg", "td3", "td7", "sac", "tqc", "crossq", "oac"], 600),
    **{"dqn": 2000, "qrdqn": 2000, "iql": 1000, "cql": 450, "maddpg": 8000, "qmix": 10_000},
}


@pytest.mark.slow
@pytest.mark.parametrize("units", [LARGE, SMALL], ids=["large", "small"])
@pytest.mark.parametrize("algo", STEPS_TO_LEARN)  # All but BC, which would clone random play.
def test_every_algorithm_learns_in_large_and_in_small_units(algo, units, tmp_path):
    task = task_for(algo, units, tmp_path, logged_steps=2000)
    steps = STEPS_TO_LEARN[algo]
    agent = parl_algos.train(algo, steps=steps, run_dir=tmp_path / "run", **task, **QUIET)
    score = parl_algos.evaluate(agent, task["env"], 100, env_kwargs=task["env_kwargs"])
    assert score["mean_return"] / (units.pay * Thermostat.STEPS) > 0.8


@pytest.mark.parametrize("kind", [DDPG, TD3])
def test_an_actor_is_pulled_back_from_a_bound_by_the_square_of_its_excess(kind):
    def actor_loss(penalty):
        model = ActorQCritic(UNBOUNDED, spaces.Box(-1, 1, (2,)), (), critics=1 + (kind is TD3))
        model.set_weights({name: 0 * value for name, value in model.get_weights().items()})
        model.actor.layers[-1].bias.set_value(np.float32([-5, 2]))
        options = {"policy_freq": 1} if kind is TD3 else {}
        algorithm = kind(model, critic_lr=0, saturation_penalty=penalty, **options)
        agent = ReplayAgent(algorithm, UNBOUNDED, spaces.Box(-1, 1, (2,)))
        return agent.learn([[0.0]], [[0.0, 0.0]], np.float32([0]), [[0.0]], [True])["actor_loss"]

    assert actor_loss(0) == 0
    assert actor_loss(0.1) == pytest.approx(0.1 * (5 - 3) ** 2 / 2, rel=1e-2)


class OneStep(gymnasium.Env):
    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        return np.float32([self.side - 0.5]), {}

    def step(self, action):
        return np.float32([0]), 0.95 if action == self.side else 0.90, True, False, {}


@pytest.mark.parametrize(("algo", "steps"), [("ppo", 5000), ("a2c", 8000)])
def test_rewards_that_differ_by_little_stay_distinct(algo, steps, tmp_path):
    agent = parl_algos.train(algo, OneStep, steps=steps, run_dir=tmp_path, **QUIET)
    assert_array_equal(agent.predict([[-0.5], [0.5]]), [0, 1])


def settings_of(algo, env, folder, **options):
    parl_algos.train(algo, env, run_dir=folder, callbacks=[stop], **QUIET, **options)
    content = json.loads((folder / "config.json").read_text())
    return {name: value for name, value in content.items() if np.isscalar(value)}


def stop(run):
    run.stop()


class Borrowed(Thermostat, CartPoleEnv):
    screen = None


class ImportsMuJoCo(Thermostat):
    __module__ = "my_mujoco_robot"


@pytest.mark.parametrize("env", [Borrowed, ImportsMuJoCo])
@pytest.mark.parametrize("algo", ["ppo", "a2c", "dqn"])
def test_a_users_class_gets_the_defaults_of_its_spaces(algo, env, tmp_path):
    plain = settings_of(algo, Thermostat, tmp_path / "plain")
    other = settings_of(algo, env, tmp_path / "other")
    assert {name for name in plain if plain[name] != other[name]} == {"env", "run_id"}
    assert other["normalize_obs"] and other["normalize_reward"]


def in_cents(env):
    return TransformReward(env, lambda reward: 100 * reward)


@pytest.mark.parametrize(
    ("env", "options", "is_normalised"),
    [
        ("Pendulum-v1", {}, False),
        (lambda: gymnasium.make("Pendulum-v1"), {}, False),
        ("Pendulum-v1", {"wrappers": [in_cents]}, True),
        (lambda: in_cents(gymnasium.make("Pendulum-v1")), {}, True),
        ("Pendulum-v1", {"env_kwargs": {"g": 1000.0}}, True),
    ],
)
def test_raw_units_are_only_for_an_unchanged_benchmark(env, options, is_normalised, tmp_path):
    settings = settings_of("td3", env, tmp_path, **options)
    assert settings["normalize_obs"] == settings["normalize_reward"] == is_normalised


@pytest.mark.parametrize(
    ("options", "warmup_steps"),
    [({"steps": 10_000}, 2000), ({}, 10_000), ({"steps": 10_000, "warmup_steps": 9000}, 9000)],
)
def test_a_default_warm_up_is_a_share_of_a_short_run(options, warmup_steps, tmp_path):
    settings = settings_of("sac", "HalfCheetah-v5", tmp_path, **options)
    assert settings["warmup_steps"] == warmup_steps


class OwnNetwork(paddle.nn.Linear):
    def __init__(self):
        super().__init__(1, 2)


def inputs_for(space, seen, asked, model=None, normalize_obs=True):
    """Return what a network gets for the rows ``asked``, once the rows ``seen`` were measured."""
    algorithm = DQN(model or OwnNetwork(), 0.99, 1e-3)
    actor = PolicyAgent(
        algorithm, space, spaces.Discrete(2), normalize_obs=normalize_obs
    ).as_actor()
    actor.observations.measure(seen)
    return actor.tensors(asked)


def test_flags_stay_flags_and_shares_do_not():
    seen = np.float32([[1, 1, 0, 0.25], [0, 1, 0, 0.75], [1, 1, 0, 0.25], [1, 1, 0, 0.75]])
    asked = np.float32([[1, 1, 0, 1], [0, 0, 1, 0]])
    inputs = inputs_for(spaces.Box(0, 1, (4,)), seen, asked)
    assert_array_equal(inputs.numpy(), [[1, 1, 0, 2], [0, 0, 1, -2]])


@pytest.mark.parametrize(
    ("space", "expected"), [(UNBOUNDED, [-1, 0, 1]), (spaces.Box(0, 1000, (1,)), [-0.1, 0, 0.5])]
)
def test_a_number_that_has_not_varied_does_not_blow_up(space, expected):
    seen = np.full((1000, 1), 300.1, np.float32)
    inputs = inputs_for(space, seen, np.float32([[200.1], [300.1], [800.1]]))
    assert_allclose(inputs.numpy().ravel(), expected, atol=1e-6)


def test_outliers_stay_small_and_distinct():
    asked = np.float32([[-1e6], [-4], [5], [20], [21]])
    inputs = inputs_for(UNBOUNDED, np.float32([[-1], [1]]), asked)
    expected = [-5 - np.log(1e6 - 4), -4, 5, 5 + np.log(16), 5 + np.log(17)]
    assert_allclose(inputs.numpy().ravel(), expected, rtol=1e-6)


def test_statistics_of_the_earlier_format_go_on_clipping():
    space = spaces.Box(0, 1, (1,))
    agent = PolicyAgent(
        DQN(OwnNetwork(), 0.99, 1e-3), space, spaces.Discrete(2), normalize_obs=True
    )
    stored = {"count": 400, "mean": np.array([0.0025]), "squares": np.array([1.0])}
    agent.load_state_dict({**agent.state_dict(), "observations": {"obs": stored}})
    agent.load_state_dict(agent.state_dict())
    inputs = agent.as_actor().tensors(np.float32([[0], [1]]))
    assert_allclose(inputs.numpy().ravel(), [-0.05, 10], rtol=1e-5)


def test_small_counts_in_bytes_are_standardised_for_a_built_in_network():
    space = spaces.Box(0, 255, (1,), np.uint8)
    model = QNetwork(space, spaces.Discrete(2))
    seen = np.uint8([[1], [3]])
    assert_allclose(model.encoder(inputs_for(space, seen, seen, model)).numpy(), [[-1], [1]], 1e-6)
    assert_array_equal(inputs_for(space, seen, seen).numpy(), seen)


def test_ones_own_network_gets_pixels_as_they_are():
    space = spaces.Box(0, 1, (1, 36, 36))
    seen = np.random.default_rng(0).random((3, 1, 36, 36), np.float32)
    assert_array_equal(inputs_for(space, seen, seen).numpy(), seen)


PARTS = spaces.Dict(arm=spaces.Dict(angle=UNBOUNDED), token=UNBOUNDED, gear=spaces.Discrete(9))


@pytest.mark.parametrize("keys", [["arm"], ["arm.angle"], "arm"])
def test_only_the_named_keys_are_standardised(keys):
    rows = np.float32([[5], [7]])
    seen = {"arm": {"angle": rows}, "token": rows, "gear": np.int64([5, 7])}
    inputs = inputs_for(PARTS, seen, seen, normalize_obs=keys)
    assert_array_equal(inputs["arm"]["angle"].numpy(), [[-1], [1]])
    assert_array_equal(inputs["token"].numpy(), rows)


@pytest.mark.parametrize(
    ("space", "key", "message"),
    [(PARTS, "tokens", "'token'"), (PARTS, "gear", "a Box"), (UNBOUNDED, "x", "true or false")],
)
def test_a_key_with_nothing_to_standardise_is_refused(space, key, message):
    with pytest.raises(InputError, match=f"normalize_obs.*{message}"):
        inputs_for(space, None, None, normalize_obs=[key])


class TwoParts(gymnasium.ObservationWrapper):
    def __init__(self):
        super().__init__(Thermostat(LARGE))
        self.observation_space = spaces.Dict(room=UNBOUNDED, wish=UNBOUNDED)

    def observation(self, obs):
        return {"room": obs[:1], "wish": obs[1:]}


def test_the_keys_are_a_flag_and_survive_a_resume(tmp_path):
    words = ["train", "a2c", f"{__name__}:TwoParts", "--run-dir", str(tmp_path), "--no-progress"]
    assert main([*words, "--steps", "40", "--normalize-obs", "room"]) == 0
    assert main([*words, "--steps", "80", "--normalize-obs", "room", "--resume"]) == 0
    assert list(parl_algos.load(tmp_path).state_dict()["observations"]) == ["obs.room"]


def test_a_loop_that_only_learns_gets_statistics_too():
    both = UNBOUNDED, spaces.Discrete(2)
    agent = ReplayAgent(DQN(QNetwork(*both), 0.99, 1e-3), *both, normalize_obs=True)
    obs = np.float32([[500], [700]])
    agent.learn(obs, [0, 1], np.float32([0, 1]), obs, [True, True])
    assert_array_equal(agent.as_actor().tensors(obs).numpy(), [[-1], [1]])


def test_an_export_standardises_as_predict_does(tmp_path):
    pytest.importorskip("paddle2onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    low = np.float64([0, -np.inf, -np.inf, -np.inf])
    both = spaces.Box(low, np.where(low, np.inf, 1), dtype=np.float64), spaces.Box(-1, 1, (1,))
    agent = parl_algos.agents.RolloutAgent(PPO(ActorCritic(*both)), *both, normalize_obs=True)
    agent.as_actor().observations.measure(np.float64([[0, 0.1, 1e9, -1], [1, 0.1, 1e9 + 1, 1]]))
    obs = np.float64([[1, 0.1, 1e9, 0], [0, 0.3, 1e9 + 0.5, 90], [0, 0, 1e9 + 1, -1e4]])
    (path,) = export(agent, tmp_path / "policy.onnx")
    (actions,) = onnxruntime.InferenceSession(path).run(None, {"obs": obs})
    assert_allclose(actions, agent.predict(obs), atol=1e-6)


@pytest.mark.parametrize("algo", ["dqn", "td3", "sac", "td7", "qmix"])
def test_a_run_starts_with_the_policy_of_init_from(algo, tmp_path):
    settings = {**small_run(algo, tmp_path)[1], **task_for(algo, LARGE, tmp_path), **QUIET}
    first = parl_algos.train(algo, steps=40, run_dir=tmp_path / "first", **settings)
    settings |= {"warmup_steps": 1000, "steps": 200}
    quiet = {"td3": {"noise_sigma": 0}, "td7": {"noise_sigma": 0}}.get(algo, {})
    second = parl_algos.train(
        algo, init_from=first.run_dir, run_dir=tmp_path / "second", **settings, **quiet
    )
    then, now = first.state_dict(), second.state_dict()
    assert now["rewards"]["moments"]["count"] > 200 * (2 if algo == "qmix" else 1)
    for name in {"log_alpha", "target_range", "seen_range"} & then["algorithm"].keys():
        assert_array_equal(now["algorithm"][name], then["algorithm"][name])
    config = json.loads((second.run_dir / "config.json").read_text())
    assert not config["uniform_warmup"] and config.get("epsilon_start", 0.05) == 0.05


@pytest.mark.parametrize(("algo", "steps"), [("dqn", 1000), ("td3", 400)])
def test_a_good_policy_plays_well_from_the_first_step(algo, steps, tmp_path):
    task = {**task_for(algo, LARGE, tmp_path), **QUIET}
    good = parl_algos.train(algo, steps=steps, run_dir=tmp_path / "good", **task)
    returns = []

    def watch(run):
        returns.extend(episode.episode_return for episode in run.episodes)
        if run.step >= 200:
            run.stop()

    parl_algos.train(
        algo, init_from=good.run_dir, run_dir=tmp_path / "on", callbacks=[watch], **task
    )
    assert np.mean(returns) / (LARGE.pay * Thermostat.STEPS) > 0.75
