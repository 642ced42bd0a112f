"""``encoder=`` and ``critic_only=``, in every built-in network."""

import functools
import json
from dataclasses import dataclass

import gymnasium
import numpy as np
import paddle
import pytest
from gymnasium import spaces

import parl_algos
from parl_algos.cli import main
from parl_algos.errors import InputError, InputTypeError
from parl_algos.models import ActorCritic
from parl_algos.run import PPORecipe, export

BOX = spaces.Box(-9, 9, (2,))
OBSERVATIONS = spaces.Dict(answer=BOX, sensor=BOX)
QUIET = {"progress": False, "eval_every": 0}
ROLLOUT = {"steps": 64, "num_envs": 2, "rollout_steps": 16}
REPLAY = {"steps": 48, "num_envs": 2, "warmup_steps": 24, "batch_size": 8, "hidden_sizes": (8,)}


class Hint(gymnasium.Env):
    observation_space = OBSERVATIONS

    def __init__(self, discrete=False):
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), float(np.sum(action)) + 1, self.steps == 4, False, {}

    def observe(self):
        return {key: self.np_random.uniform(-1, 1, 2).astype(np.float32) for key in OBSERVATIONS}


class Pair:
    possible_agents = ("a", "b")

    def __init__(self):
        self.games = {name: Hint(discrete=True) for name in self.possible_agents}

    def observation_space(self, agent):
        return OBSERVATIONS

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {name: game.reset(seed=seed)[0] for name, game in self.games.items()}, {}

    def step(self, actions):
        results = {name: self.games[name].step(action) for name, action in actions.items()}
        self.agents = [name for name in results if not results[name][2]]
        return tuple({name: results[name][i] for name in results} for i in range(5))


class Tiny(paddle.nn.Layer):
    size = 5

    def __init__(self, space):
        super().__init__()
        self.keys = list(space)
        self.mix = paddle.nn.Linear(2, 5)

    def forward(self, obs):
        assert list(obs) == self.keys
        return self.mix(obs["sensor"])


CASES = {
    "ppo": ("ppo", Hint, ROLLOUT),
    "ppo-lstm": ("ppo", Hint, {**ROLLOUT, "recurrent": True}),
    "a2c": ("a2c", Hint, ROLLOUT),
    "impala": ("impala", Hint, {**ROLLOUT, "collectors": 0}),
    "reinforce": ("reinforce", Hint, {"steps": 64, "baseline": True}),
    "ddpg": ("ddpg", Hint, REPLAY),
    "td3-lstm": ("td3", Hint, {**REPLAY, "recurrent": True}),
    "td7": ("td7", Hint, {**REPLAY, "target_every": 4}),
    "sac": ("sac", Hint, REPLAY),
    "tqc": ("tqc", Hint, REPLAY),
    "crossq": ("crossq", Hint, {**REPLAY, "critic_sizes": (8,)}),
    "oac": ("oac", Hint, REPLAY),
    "mappo": ("mappo", Pair, {**ROLLOUT, "batch_size": 16}),
    "maddpg": ("maddpg", Pair, {**REPLAY, "updates_per_step": 0.25}),
    "qmix": ("qmix", Pair, {**REPLAY, "updates_per_step": 0.25}),
}


class FirstWeights(parl_algos.run.Callback):
    def on_start(self, run):
        self.weights = run.agent.get_weights()


@pytest.mark.parametrize("case", CASES)
def test_the_encoder_learns_and_the_policy_does_without_the_critics_keys(case, tmp_path):
    algo, env, settings = CASES[case]
    first = FirstWeights()
    options = {"encoder": Tiny, "critic_only": ["answer"], "callbacks": [first], **QUIET}
    agent = parl_algos.train(algo, env, run_dir=tmp_path, **settings, **options)
    trained = agent.get_weights()
    mixes = [name for name in trained if name.endswith("mix.weight")]
    assert mixes
    assert not any(np.array_equal(first.weights[name], trained[name]) for name in mixes)

    def ask(policy, **parts):
        obs = {key: np.float32(value) for key, value in parts.items()}
        answer = policy.predict({"a": obs} if env is Pair else obs)
        return repr(answer)

    loaded = parl_algos.load(tmp_path, encoder=Tiny)
    assert ask(loaded, sensor=[0.3, 1]) == ask(agent, sensor=[0.3, 1], answer=[7, -7])


@pytest.mark.parametrize("recurrent", [False, True])
def test_dqn_takes_an_encoder(recurrent, tmp_path):
    options = {"env_kwargs": {"discrete": True}, "recurrent": recurrent, **REPLAY, **QUIET}
    agent = parl_algos.train("dqn", Hint, run_dir=tmp_path, encoder=Tiny, **options)
    assert "encoder.layer.mix.weight" in agent.get_weights()


@pytest.mark.parametrize("case", ["ppo", "ppo-lstm", "td3-lstm", "td7", "sac"])
def test_the_critic_sees_its_keys(case, tmp_path):
    algo, env, settings = CASES[case]
    agent = parl_algos.train(algo, env, run_dir=tmp_path, critic_only="answer", **settings, **QUIET)
    model = agent.alg.model
    state = paddle.zeros([1, agent.state_size])

    def value(answer):
        obs = {"sensor": paddle.ones([1, 2]), "answer": paddle.full([1, 2], answer)}
        if algo == "ppo":
            return model.value(obs, state)[0] if agent.state_size else model.value(obs)
        obs = model.remember(obs, state)[0] if agent.state_size else obs
        return model.value(obs, paddle.zeros([1, 1]))[0]

    assert value(1.0).item() != value(-1.0).item()


def test_a_resumed_run_needs_its_encoder_and_goes_on_bit_for_bit(tmp_path):
    options = {"encoder": Tiny, "critic_only": ["answer"], **REPLAY, **QUIET}
    whole = parl_algos.train("sac", Hint, run_dir=tmp_path / "whole", **options)
    parl_algos.train("sac", Hint, run_dir=tmp_path / "cut", **{**options, "steps": 32})
    with pytest.raises(InputError, match=r"Name it again: encoder='.*test_encoder:Tiny'"):
        parl_algos.train("sac", Hint, run_dir=tmp_path / "cut", resume=True, steps=48)
    with pytest.raises(InputError, match="cannot change encoder"):
        parl_algos.train("sac", Hint, run_dir=tmp_path / "cut", resume=True, encoder=lambda s: s)
    resumed = parl_algos.train("sac", Hint, run_dir=tmp_path / "cut", resume=True, **options)
    np.testing.assert_equal(resumed.get_weights(), whole.get_weights())


def test_the_commands_take_an_encoder_and_no_file_imports_one(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = ["--encoder", f"{__name__}:Tiny"]
    train = ["train", "ppo", f"{__name__}:Hint", "--steps", "8", "--rollout-steps", "2"]
    assert main([*train, "--run-dir", "r", "--critic-only", "answer", *flags]) == 0
    assert " ".join(flags) in capsys.readouterr().err
    assert main(["export", "r", "p.safetensors", *flags]) == 0
    assert main(["export", "p.safetensors", "q.safetensors"]) == 2
    assert " ".join(flags) in capsys.readouterr().err
    assert main(["export", "p.safetensors", "q.safetensors", *flags]) == 0
    (tmp_path / "bomb.py").write_text("raise SystemExit(7)")
    (tmp_path / "c.json").write_text(json.dumps({"encoder": "bomb:Tiny"}))
    assert main([*train, "--config", "c.json"]) == 2


@pytest.mark.slow
@pytest.mark.parametrize("case", ["ppo-lstm", "sac"])
def test_an_export_has_no_input_for_the_critics_keys(case, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("paddle2onnx")
    algo, env, settings = CASES[case]
    options = {"encoder": Tiny, "critic_only": ["answer"], **settings, **QUIET}
    agent = parl_algos.train(algo, env, run_dir=tmp_path / "run", **options)
    session = onnxruntime.InferenceSession(export(agent, tmp_path / "p.onnx")[0])
    sensor = np.float32([[0.3, 1], [-2, 0]])
    state = {"state": np.zeros((2, agent.state_size), np.float32)} if agent.state_size else {}
    assert [each.name for each in session.get_inputs()] == ["obs.sensor", *state]
    expected = agent.predict({"sensor": sensor})
    action = session.run(None, {"obs.sensor": sensor, **state})[0]
    np.testing.assert_allclose(action, expected[0] if state else expected, atol=1e-5)


class Scaled(Tiny):
    def __init__(self, space, factor):
        super().__init__(space)
        self.factor = factor

    def forward(self, obs):
        return self.factor * super().forward(obs)


def test_load_refuses_another_encoder_though_its_weights_fit(tmp_path):
    def scaled(factor):
        return functools.partial(Scaled, factor=factor)

    run = tmp_path / "run"
    agent = parl_algos.train("ppo", Hint, run_dir=run, encoder=scaled(3), **ROLLOUT, **QUIET)
    (file,) = export(agent, tmp_path / "p.safetensors")
    obs = OBSERVATIONS.sample()
    for source in (run, file):
        assert parl_algos.load(source, encoder=scaled(3)).predict(obs) == agent.predict(obs)
        with pytest.raises(InputError, match=r"had the encoder .*Scaled.*, and this is .*Tiny"):
            parl_algos.load(source, encoder=Tiny)
    with pytest.raises(InputError, match="with other values"):
        parl_algos.load(run, encoder=scaled(4))


def test_a_policy_is_evaluated_where_the_critics_keys_are_missing(tmp_path):
    def deployed():
        return gymnasium.wrappers.FilterObservation(Hint(), ["sensor"])

    options = {"critic_only": "answer", "eval_env": deployed, "progress": False, **ROLLOUT}
    agent = parl_algos.train("ppo", Hint, run_dir=tmp_path, **options)
    assert parl_algos.evaluate(agent, deployed) == parl_algos.evaluate(agent, Hint)


class InAList(Tiny):
    def __init__(self, space):
        super().__init__(space)
        self.blocks = [self.mix, paddle.nn.Linear(5, 5)]


class TooWide(Tiny):
    size = 4


class ReadsAnswer(Tiny):
    def forward(self, obs):
        return self.mix(obs["answer"])


@dataclass(frozen=True, kw_only=True)
class OwnRecipe(PPORecipe):
    def build_model(self, observation_space, action_space, rng):
        return ActorCritic(observation_space, action_space)


@pytest.mark.parametrize(
    ("algo", "options", "message"),
    [
        ("ppo", {"encoder": TooWide}, r"size is 4, so .* to \[3, 4\], got \[3, 5\]"),
        ("sac", {"encoder": lambda space: paddle.nn.Linear(2, 2)}, "has no size"),
        ("ppo", {"encoder": InAList}, "InAList.blocks.1 is in a plain list"),
        ("ppo", {"encoder": Scaled}, r"takes \(space, factor\). Bind other arguments"),
        ("sac", {"encoder": lambda space: 3}, "must give a Paddle layer, got int"),
        ("ppo", {"encoder": Tiny(OBSERVATIONS)}, "must be a class or function"),
        ("ppo", {"encoder": Tiny, "model": ActorCritic}, "shapes the built-in network"),
        ("ppo", {"critic_only": ["anser"]}, "got 'anser'. Did you mean 'answer'"),
        ("ppo", {"critic_only": ["answer", "sensor"]}, "nothing to see"),
        ("ppo", {"critic_only": ["answer"], "encoder": ReadsAnswer}, "reads the key 'answer'"),
        ("ppo", {"critic_only": ["answer"], "model": ActorCritic}, "must act without those keys"),
        (OwnRecipe, {"encoder": Tiny}, "not in the network that OwnRecipe builds"),
        (OwnRecipe, {"critic_only": ["answer"]}, "must act without those keys"),
        ("dqn", {"critic_only": ["answer"]}, "has no critic"),
        ("reinforce", {"critic_only": ["answer"]}, "is for a learned baseline"),
    ],
)
def test_what_cannot_work_is_refused_before_training(algo, options, message, tmp_path):
    with pytest.raises((InputError, InputTypeError), match=message):
        parl_algos.train(algo, Hint, run_dir=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_critic_only_needs_a_dict(tmp_path):
    with pytest.raises(InputError, match="the observation is no Dict"):
        parl_algos.train("ppo", "CartPole-v1", run_dir=tmp_path, critic_only=["state"])
