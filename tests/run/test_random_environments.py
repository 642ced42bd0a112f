"""Seeded random environments: sound ones go through a run's whole life, and defects are named."""

import copy
import functools
import re

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_equal
from paddle import inference

import parl_algos
from parl_algos._base.nest import named_leaves
from parl_algos.env import check_env
from parl_algos.errors import InputError, NonFiniteError
from parl_algos.run import export

KEYS = ["z", "a", "goal", "two words", "0", "é"]
LENGTH = 7
pytestmark = pytest.mark.filterwarnings("ignore:.*Casting input x")


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_leaf(rng):
    shape = pick(rng, [(), (1,), (3,), (2, 2), (1, 2, 1)])
    integers = pick(rng, [np.int64, np.int32, np.int8, np.uint8])
    start = 0 if integers is np.uint8 else int(rng.integers(-2, 3))
    sizes = rng.integers(1, 4, shape or (2,))
    makers = [
        lambda: spaces.Box(-1, 3, shape, pick(rng, [np.float16, np.float32, np.float64])),
        lambda: spaces.Box(pick(rng, [0, -np.inf]), np.inf, shape),
        lambda: spaces.Box(start, 9, shape, integers),
        lambda: spaces.Box(0, 1, shape, np.bool_),
        lambda: spaces.Discrete(int(rng.integers(1, 5)), start=start, dtype=integers),
        lambda: spaces.MultiDiscrete(sizes, integers, start=np.full_like(sizes, start)),
        lambda: spaces.MultiBinary(shape or 2),
    ]
    return pick(rng, makers)()


def random_space(rng, depth=3):
    if depth == 0 or rng.random() < 0.35:
        return random_leaf(rng)
    parts = [random_space(rng, depth - 1) for _ in range(rng.integers(1, 4))]
    if rng.random() < 0.5:
        return spaces.Tuple(parts)
    return spaces.Dict(list(zip(rng.permutation(KEYS).tolist(), parts, strict=False)))


def random_info(rng, depth=2):
    makers = [
        lambda: None,
        lambda: int(rng.integers(3)),
        lambda: pick(rng, [0.5, np.nan, True, np.float32(2), 2**70, "text", b"bytes"]),
        lambda: np.zeros(rng.integers(0, 3, rng.integers(3)), pick(rng, [float, bool, "U2"])),
        lambda: [[1], [2, 3]][: rng.integers(3)],
        lambda: random_info(rng, depth - 1) if depth else {},
    ]
    keys = ["a", "_a", "b", "lives", "final_obs", "final_info", "episode", 3, (1, 2)]
    return {pick(rng, keys): pick(rng, makers)() for _ in range(rng.integers(4))}


class RandomEnv(gymnasium.Env):
    """``layout`` seeds the spaces. ``spoil(result)`` is called at ``at``: an episode and a step."""

    def __init__(self, layout, bounded_actions=False, at=None, spoil=None):
        rng = np.random.default_rng(layout)
        self.observation_space = random_space(rng)
        self.action_space = spaces.Box(-1, 3, (2, 2)) if bounded_actions else random_space(rng)
        self.at, self.spoil, self.episodes = at, spoil, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes, self.steps = self.episodes + 1, 0
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.finish(observation=self.observation_space.sample())

    def step(self, action):
        assert action in self.action_space
        self.steps += 1
        is_over, is_cut = self.steps == LENGTH, self.np_random.random() < 0.5
        return self.finish(
            observation=self.observation_space.sample(),
            reward=sum(float(np.tanh(np.sum(part))) for _, part in named_leaves(action)),
            terminated=is_over and not is_cut,
            truncated=is_over and is_cut,
        )

    def finish(self, **result):
        result["info"] = random_info(self.np_random)
        if self.at == (self.episodes, self.steps):
            self.spoil(result)
        return tuple(result.values())


def train(algo, env, run_dir, **settings):
    own = {
        "a2c": {"rollout_steps": 5},
        "ppo": {"rollout_steps": 5, "epochs": 1},
        "reinforce": {},
        "sac": {"warmup_steps": 12, "batch_size": 4, "memory_size": 100},
    }
    shared = {"num_envs": 2, "hidden_sizes": (4,), "eval_every": 0, "threads": 1, "steps": 40}
    settings = {**shared, **own[algo], **settings}
    return parl_algos.train(algo, env, run_dir=run_dir, progress=False, **settings)


def run_exported(files, obs):
    config = inference.Config(*map(str, files))
    config.disable_glog_info()
    config.switch_ir_optim(False)
    predictor = inference.create_predictor(config)
    for name, value in obs.items():
        predictor.get_input_handle(name).copy_from_cpu(value)
    predictor.run()
    names = predictor.get_output_names()
    return {name: predictor.get_output_handle(name).copy_to_cpu() for name in names}


def as_inputs(obs, space):
    """Return a batch of one, in the dtypes that ``export`` names."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        return {
            f".{key}{path}": value
            for key in keys
            for path, value in as_inputs(obs[key], space[key]).items()
        }
    is_discrete = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    dtype = np.int64 if is_discrete else np.uint8 if space.dtype == np.uint8 else np.float32
    return {"": np.array([obs], dtype)}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_a_random_environment_trains_resumes_evaluates_and_exports(tmp_path, caplog, seed):
    algo = ["a2c", "ppo", "reinforce", "sac"][seed % 4]
    env = functools.partial(RandomEnv, seed, algo == "sac")
    options = {"normalize_obs": seed % 3 == 0}
    assert check_env(env, episodes=2) == 2 * LENGTH

    def stop_half_way(run):
        if run.step >= 20:
            run.stop()

    unbroken = train(algo, env, tmp_path / "unbroken", **options)
    train(algo, env, tmp_path / "broken", callbacks=[stop_half_way], **options)
    resumed = train(algo, env, tmp_path / "broken", resume=True, **options)
    assert_equal(resumed.get_weights(), unbroken.get_weights())

    agent = parl_algos.load(tmp_path / "broken")
    scores = parl_algos.evaluate(agent, env, 2, record=tmp_path / "episodes.npz")
    assert scores == parl_algos.evaluate(unbroken, env, 2) and scores["lengths"] == [LENGTH] * 2

    obs, _ = env().reset(seed=0)
    inputs = {f"obs{path}": x for path, x in as_inputs(obs, agent.observation_space).items()}
    outputs = run_exported(export(agent, tmp_path / "policy"), inputs)
    expected = dict(named_leaves(agent.predict(obs), "action"))
    assert outputs.keys() == expected.keys()
    for name, action in expected.items():
        assert_allclose(outputs[name][0], np.asarray(action, float), atol=2e-3)
    assert [record for record in caplog.records if record.name.startswith("parl_algos")] == []


def spoil_a_leaf(rng, space, name):
    """Return a function that spoils one part of a sample of ``space``, and that part's name."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        is_dict = isinstance(space, spaces.Dict)
        key = pick(rng, list(space.keys()) if is_dict else range(len(space)))
        if rng.random() < 0.15:
            without = (lambda d: {k: d[k] for k in d if k != key}) if is_dict else lambda t: t[:key]
            return without, f"{name}[{key!r}] is missing"
        inner, name = spoil_a_leaf(rng, space[key], f"{name}[{key!r}]")

        def spoil(sample):
            parts = dict(sample) if is_dict else list(sample)
            parts[key] = inner(parts[key])
            return parts if is_dict else tuple(parts)

        return spoil, name
    values = [None, "text", np.zeros(np.prod(space.shape, dtype=int) + 4)]
    values += [np.full(space.shape, pick(rng, [np.nan, np.inf, -np.inf]))]
    if space.dtype.kind != "f":
        values += [np.full(space.shape, 0.5), np.full(space.shape, 1e30)]
    value = pick(rng, values)
    return lambda _: copy.copy(value), name


def random_defect(rng, space):
    """Return when it strikes, a function that spoils a result, and the name of what is wrong."""
    wrong_values = {
        "reward": [None, np.nan, -np.inf, np.ones(2), "high", {}],
        "terminated": [0.5, "False", np.nan, [True, False]],
        "truncated": [-0.5, "no", np.zeros(3, bool)],
        "info": ["fine", 3, [1, 2]],
    }
    field = pick(rng, ["observation"] * 4 + list(wrong_values))
    if field == "observation":
        change, name = spoil_a_leaf(rng, space, field)
    else:
        value = pick(rng, wrong_values[field])
        change, name = (lambda _: value), field
    first_step = 0 if field == "observation" else 1
    at = int(rng.integers(1, 4)), int(rng.integers(first_step, LENGTH + 1))
    return at, lambda result: result.update({field: change(result[field])}), name


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_a_random_defect_is_named_by_check_and_by_train(tmp_path, seed):
    rng = np.random.default_rng([seed, 1])
    at, spoil, name = random_defect(rng, RandomEnv(seed).observation_space)
    env = functools.partial(RandomEnv, seed, at=at, spoil=spoil)
    words = rf"copy 0, episode {at[0]}, step {at[1]}( \(reset\))?: {re.escape(name)}"
    with pytest.raises(InputError, match=words) as checked:
        check_env(env)
    with pytest.raises((InputError, NonFiniteError), match=words):
        train("a2c", env, tmp_path, steps=60)
    assert len(str(checked.value)) < 300 and "\n" not in str(checked.value)
