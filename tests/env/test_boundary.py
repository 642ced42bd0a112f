"""What an environment returns is checked once, wherever it runs."""

import functools
import threading
from fractions import Fraction

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from numpy.testing import assert_equal

import parl_algos
from parl_algos.collect import Collector
from parl_algos.env import check_env, make_env
from parl_algos.errors import InputError, NonFiniteError, UserError
from tests.env.toys import Spoilable, TwoPartError

OBS, REWARD, TERMINATED, TRUNCATED, INFO = range(5)
BYTES = spaces.Box(0, 255, (3,), np.uint8)
GOAL = spaces.Dict(goal=spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))]))


@pytest.fixture
def train(tmp_path):
    options = {"steps": 40, "num_envs": 2, "eval_every": 0, "hidden_sizes": (4,), "threads": 1}

    def train(env, algo="a2c", **settings):
        settings = {"run_dir": tmp_path / "run", **options, **settings}
        return parl_algos.train(algo, env, progress=False, **settings)

    return train


def spoilt(field, value, space=None, at=2):
    return functools.partial(Spoilable, space, field, value, at)


def second_step(factory, **options):
    with make_env(factory, **options) as env:
        env.reset(seed=0)
        env.step([0])
        return env.step([0])


class Zeros:
    def act(self, obs):
        return np.zeros(2, np.int64)

    def to_env(self, action):
        return action

    def predict(self, obs):
        return 0


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (spoilt(OBS, np.zeros(7, np.float32)), r"observation must have the shape \(3,\), got \(7,"),
        (spoilt(OBS, 0.5), r"observation must have the shape \(3,\), got \(\)"),
        (spoilt(OBS, np.zeros((3, 2)), spaces.Box(0, 1, (2, 3))), r"shape \(2, 3\), got \(3, 2\)"),
        (spoilt(OBS, np.full(3, 0.5), BYTES), "observation must hold whole .* uint8, got 0.5"),
        (spoilt(OBS, [0, 256, 0], BYTES), "observation must hold whole .* uint8, got 256"),
        (spoilt(OBS, [0, 1e39, 0]), r"observation\[1\] must be finite"),
        (spoilt(OBS, [0, [1, 2], 0]), "observation must be a float32 array"),
        (spoilt(OBS, np.zeros(3, complex)), "observation must be a float32 array"),
        (spoilt(OBS, np.full(50, np.inf), spaces.Box(-np.inf, np.inf, (50,))), "must be finite"),
        (spoilt(OBS, {"gaol": 0}, GOAL), r"observation\['goal'\] is missing.*'gaol'"),
        (spoilt(OBS, {"goal": (0,)}, GOAL), r"observation\['goal'\]\[1\] is missing"),
        (spoilt(OBS, {"goal": (3, [0, 0])}, GOAL), r"\['goal'\]\[0\] .* within \[0, 2\], got 3"),
        (spoilt(REWARD, None), "reward must be a finite number, got None"),
        (spoilt(REWARD, [1.0, 2.0]), "reward must be a finite number"),
        (spoilt(REWARD, 1j), "reward must be a finite number"),
        (spoilt(REWARD, 1e39), "reward must be a finite number"),
        (spoilt(TERMINATED, "False"), "terminated must be a bool"),
        (spoilt(TERMINATED, np.nan), "terminated must be a bool"),
        (spoilt(TRUNCATED, np.zeros(2, bool)), "truncated must be a bool"),
        (spoilt(INFO, "fine"), "info must be a dict"),
        (spoilt(slice(0, 2), []), "step must return .* got 3 values"),
    ],
)
def test_check_and_train_refuse_a_fault_in_the_same_words(train, env, words):
    with pytest.raises(InputError, match=f"^copy 0, episode 1, step 2: .*{words}") as checked:
        check_env(env)
    with pytest.raises((InputError, NonFiniteError)) as trained:
        train(env)
    assert str(checked.value) in str(trained.value)
    assert len(str(checked.value)) < 200


@pytest.mark.parametrize(
    ("field", "value", "expected", "warning"),
    [
        (OBS, np.full(3, 0.25), [[0.25] * 3], None),
        (OBS, [1, 0, True], [[1, 0, 1]], None),
        (OBS, np.ones((1, 3), np.float32), [[1, 1, 1]], None),
        (REWARD, np.array([2]), [2], None),
        (REWARD, True, [1], None),
        (REWARD, Fraction(1, 2), [0.5], None),
        (REWARD, "1.5", [1.5], "reward is the text"),
        (TERMINATED, 1, [True], None),
        (TERMINATED, np.array([0.0]), [False], None),
        (TERMINATED, 2, [True], "terminated must be a bool, got 2; it counts as True"),
        (TRUNCATED, None, [False], "it counts as False"),
        (TRUNCATED, {}, [False], "it counts as False"),
        (INFO, None, {}, None),
    ],
)
def test_a_near_miss_is_accepted(caplog, field, value, expected, warning):
    env = spoilt(field, value)
    result = second_step(env)
    assert_equal(result[field], expected)
    assert [each.dtype for each in result[:4]] == [np.float32, np.float64, bool, bool]
    assert check_env(env) > 0
    assert warning in caplog.text if warning else not caplog.records


def test_an_observation_outside_its_bounds_trains_with_one_warning(train, caplog):
    env = spoilt(OBS, np.float32([0, 5, 0]))
    words = "step 2: observation[1] must be finite and within [-1, 1], got 5.0"
    train(env, eval_every=20)
    assert [words in record.getMessage() for record in caplog.records] == [True]
    with pytest.raises(InputError) as checked:
        check_env(env)
    assert words in str(checked.value)


def test_a_terminal_state_just_beyond_a_discrete_space_trains(train, caplog):
    train(spoilt(OBS, 4, spaces.Discrete(4), at=Spoilable.length))
    assert "within [0, 3], got 4" in caplog.text


def test_a_key_that_the_space_lacks_is_left_out_with_a_warning(caplog):
    obs, *_ = second_step(spoilt(OBS, {"goal": [1, [0, 0]], "speed": 3}, GOAL))
    assert_equal(obs, {"goal": ([1], [[0, 0]])})
    assert "['speed'], which its space lacks" in caplog.text


class Late(Spoilable):
    """Has a near miss at once and, in the copy with a given seed, a fault in its third episode."""

    def __init__(self, wrong_seed):
        super().__init__(None, TRUNCATED, None, 1)
        self.wrong_seed = wrong_seed

    def step(self, action):
        obs, *rest = super().step(action)
        is_wrong = self.np_random_seed == self.wrong_seed and (self.episodes, self.steps) == (3, 2)
        return obs[:1] if is_wrong else obs, *rest


@pytest.mark.slow
@pytest.mark.parametrize("host", [{}, {"subprocesses": True}, {"collectors": 2}])
def test_a_late_fault_names_its_copy_and_warnings_reach_this_process(train, caplog, tmp_path, host):
    seeds = []
    train(lambda: Seeds(seeds), run_dir=tmp_path / "seeds")
    with pytest.raises(InputError, match=r"^copy 1, episode 3, step 2: observation must have the"):
        train(functools.partial(Late, seeds[1]), **host)
    assert [record.name for record in caplog.records] == ["parl_algos"]
    assert "truncated must be a bool" in caplog.text


class Seeds(Spoilable):
    def __init__(self, seeds):
        super().__init__()
        self.seeds = seeds

    def reset(self, *, seed=None, options=None):
        self.seeds += [] if seed is None else [seed]
        return super().reset(seed=seed)


def looped():
    info = {}
    info["a"] = info["b"] = info
    return info


def odd_infos():
    return [
        {"contacts": np.zeros(2), "n": 1, "lives": {"red": 1}, 7: "seven"},
        {"contacts": np.zeros(5), "n": None, "lives": 3, "_n": 0, "final_obs": "mine"},
        {"contacts": {"left": []}, "n": 2**80, "lock": threading.Lock(), "lives": [1, 2]},
        {"n": 0.5, "error": TwoPartError("this", "that"), "loop": looped(), "final_info": 1},
        None,
    ]


class Talkative(Spoilable):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, self.np_random.choice(odd_infos())


@pytest.mark.slow
@pytest.mark.parametrize("host", [{}, {"subprocesses": True}, {"collectors": 1}])
def test_an_info_may_hold_anything(train, host):
    assert train(Talkative, steps=200, life_ends_return=True, **host)


def test_infos_are_batched_as_gymnasium_does_but_without_a_cast_or_a_broadcast():
    def infos_of(*infos):
        remaining = iter(infos)
        with make_env(lambda: Spoilable(None, INFO, next(remaining), 1), len(infos)) as env:
            env.reset()
            return env.step([0] * len(infos))[INFO]

    usual = [{"x": 1.5, "deep": {"v": np.ones(2, np.int8)}}, {}, {"x": 2.0, "word": "hi"}]
    theirs = SyncVectorEnv([functools.partial(Spoilable, None, INFO, info, 1) for info in usual])
    theirs.reset()
    assert_equal(infos_of(*usual), theirs.step([0, 0, 0])[INFO])
    assert infos_of({"x": 1}, {"x": 0.5})["x"].tolist() == [1, 0.5]
    assert infos_of({"x": 1}, {"x": None})["x"].tolist() == [1, None]
    assert_equal(list(infos_of({"x": np.ones(2)}, {"x": 3})["x"]), [np.ones(2), 3])


class FourValues(Spoilable):
    def step(self, action):
        obs, reward, done, _, _ = super().step(action)
        return obs, reward, done, {"TimeLimit.truncated": self.episodes == 2}


class BareReset(FourValues):
    def reset(self, seed=None, options=None):
        return super().reset(seed=seed)[0]


class NoOptions(FourValues):
    def reset(self, seed=None):
        return super().reset(seed=seed)[0], None


class NoSeed(FourValues):
    def reset(self):
        return super().reset()[0]


class ForgetsToSeed(FourValues):
    def reset(self, *, seed=None, options=None):
        return super().reset()


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("kind", [FourValues, BareReset, NoOptions, NoSeed, ForgetsToSeed])
def test_older_forms_of_reset_and_step_are_adapted_and_seeded(kind, wrapped):
    def play(factory):
        env = make_env(factory, seed=3)
        return [env.reset()[0], *(env.step([0])[:4] for _ in range(2 * Spoilable.length))]

    factory = (lambda: TimeLimit(kind(), 99)) if wrapped else kind
    game = play(factory)
    assert_equal(game, play(FourValues))
    assert_equal([game[4][2:], game[8][2:]], [[[True], [False]], [[False], [True]]])
    assert check_env(factory) == 5 * Spoilable.length


def test_a_registered_id_with_four_values_trains(train, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Four-v0", BareReset, max_episode_steps=3)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert parl_algos.evaluate(train(spec.id), spec.id, 1)["lengths"] == [3]


def with_attribute(name, value):
    env = Spoilable()
    setattr(env, name, value)
    return env


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("reset", lambda **_: None, r"step 0 \(reset\): observation must be .* got None"),
        ("reset", lambda **_: (np.zeros(3), {}, {}), r"step 0 \(reset\): observation must be"),
        ("reset", lambda **_: (np.zeros(3), "ready"), r"step 0 \(reset\): info must be a dict"),
        ("reset", lambda level: None, "reset needs the argument 'level'"),
        ("step", lambda action: None, "step 1: step must return .* got None"),
        ("observation_space", (3,), "must set observation_space to a Gymnasium space"),
        ("observation_space", spaces.Text(4), "Text.* is not supported"),
        ("action_space", None, "must set action_space to a Gymnasium space"),
    ],
)
def test_a_broken_interface_is_explained(train, name, value, words):
    for use in (check_env, train):
        with pytest.raises(UserError, match=words):
            use(lambda: with_attribute(name, value))


def test_copies_with_unequal_spaces_are_named():
    sizes = iter([2, 3])
    with pytest.raises(InputError, match=r"copy 1 has Discrete\(3\)"):
        make_env(lambda: Spoilable(spaces.Discrete(next(sizes))), 2)


class Strict(Spoilable):
    def __init__(self, action_space):
        super().__init__()
        self.action_space = action_space

    def step(self, action):
        assert action in self.action_space and action.dtype == self.action_space.dtype
        return super().step(action)


@pytest.mark.parametrize(
    "space", [spaces.Discrete(3, dtype=np.int32), spaces.MultiDiscrete([2, 3], np.uint8)]
)
def test_actions_have_the_spaces_dtype_in_training_replays_and_evaluation(train, caplog, space):
    env = functools.partial(Strict, space)
    train(env, steps=30)
    parl_algos.evaluate(train(env, steps=60, resume=True), env, 2)
    if not space.shape:
        parl_algos.evaluate(Zeros(), env, 2)
    assert check_env(env) and not caplog.records


def test_check_plays_only_legal_actions_and_names_a_bad_mask():
    class Masked(Spoilable):
        action_space = spaces.Tuple([spaces.Discrete(3, start=5), spaces.Box(0, 1, (1,))])

        def __init__(self, mask):
            super().__init__()
            self.action_masks = lambda: mask

        def step(self, action):
            assert action[0] == 6
            return super().step(action)

    assert check_env(lambda: Masked([0, 1, 0])) == 20
    with pytest.raises(InputError, match="no legal action"):
        check_env(lambda: Masked([0, 0, 0]))


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_users_own_vector_gives_the_rows_of_ours(mode):
    def rows(env):
        collector = Collector(env, Zeros())
        return [collector.step() for _ in range(9)]

    def copies():
        made = [Spoilable(GOAL), Spoilable(GOAL)]
        made[1].length = 3
        for seed, env in enumerate(made):
            env.np_random = np.random.default_rng(seed)
            env.reset = lambda env=env, **_: Spoilable.reset(env)
        return made

    theirs = SyncVectorEnv([lambda e=e: e for e in copies()], copy=False, autoreset_mode=mode)
    assert_equal(rows(theirs), rows(make_env(iter(copies()).__next__, 2)))


def test_a_users_own_vector_is_checked():
    env = SyncVectorEnv([Spoilable, spoilt(REWARD, np.inf)])
    with pytest.raises(NonFiniteError, match=r"^copy 1, episode 1, step 2: reward"):
        parl_algos.evaluate(Zeros(), env)
    env.step = lambda actions: (np.zeros((2, 3)), 0.0, [False] * 2, [False] * 2, {})
    with pytest.raises(InputError, match="step 1: reward must have a row for each of 2 copies"):
        parl_algos.evaluate(Zeros(), env)
    scores = parl_algos.evaluate(Zeros(), gymnasium.make_vec("CartPole-v1", 2))
    assert scores["returns"] == scores["lengths"]
