import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, VectorEnv
from numpy.testing import assert_array_equal

from parl_algos.env import CompatWrapper, is_atari, make_env
from parl_algos.errors import InputError, InputTypeError, MissingPackageError
from tests.env.processes import python
from tests.env.toys import Counter


@pytest.mark.parametrize("subprocesses", [False, True])
def test_copies_that_end_at_different_times_keep_their_final_observations(subprocesses):
    with make_env(Counter, 2, subprocesses=subprocesses) as env:
        assert isinstance(env, VectorEnv)
        assert env.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP
        first, _ = env.reset()
        steps = [env.step(np.array(actions)) for actions in ([0, 0], [1, 0], [0, 0], [0, 0])]
    # Read only now, so that a reused buffer would show.
    obs, rewards, terminated, truncated, infos = zip(*steps, strict=True)
    assert first.tolist() == [[1, 0], [1, 0]]
    expected = [[[1, 1], [1, 1]], [[2, 0], [1, 2]], [[2, 1], [2, 0]], [[2, 2], [2, 1]]]
    assert_array_equal(obs, expected)
    assert_array_equal(rewards, np.full((4, 2), 7.5))
    assert_array_equal(terminated, [[0, 0], [1, 0], [0, 0], [0, 0]])
    assert_array_equal(truncated, [[0, 0], [0, 0], [0, 1], [0, 0]])
    assert infos[1]["final_obs"][0].tolist() == [1, 2]
    assert infos[2]["final_obs"][1].tolist() == [1, 3]


def test_one_seed_gives_the_same_starts_and_actions_and_later_resets_differ():
    def draw():
        env = make_env("Pendulum-v1", 3, seed=np.int64(5))
        actions = env.action_space.sample(), env.single_action_space.sample()
        return env.reset()[0], env.reset()[0], *actions

    once, again = draw(), draw()
    for a, b in zip(once, again, strict=True):
        assert_array_equal(a, b)
    assert len(np.unique(np.concatenate(once[:2]), axis=0)) == 6


def test_neighbouring_seeds_share_no_copy():
    env = make_env("CartPole-v1", 8)
    starts = np.concatenate([env.reset(seed=seed)[0] for seed in (0, 1)])
    assert len(np.unique(starts, axis=0)) == 16
    assert_array_equal(starts[:8], make_env("CartPole-v1", 8, seed=0).reset()[0])


def test_a_list_of_seeds_is_used_as_it_is():
    obs, _ = make_env("CartPole-v1", 2).reset(seed=[3, 9])
    assert_array_equal(obs[1], gymnasium.make("CartPole-v1").reset(seed=9)[0])


def test_env_kwargs_reach_the_environment_and_its_time_limit():
    env = make_env("Pendulum-v1", env_kwargs={"g": 1.5, "max_episode_steps": 1})
    env.reset()
    assert env.get_attr("g") == (1.5,)
    assert env.step(np.zeros((1, 1), np.float32))[3].all()


def test_a_module_may_register_the_id_or_hold_a_factory(tmp_path, monkeypatch):
    (tmp_path / "my_envs.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('Mine-v0', 'tests.env.toys:Counter', kwargs={'limit': 9})\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert make_env("my_envs:Mine-v0").get_attr("limit") == (9,)
    assert make_env("tests.env.toys:Counter", env_kwargs={"limit": 4}).get_attr("limit") == (4,)
    del gymnasium.registry["Mine-v0"], sys.modules["my_envs"]


def test_a_factory_may_return_an_environment_wrapped_for_parl():
    env = make_env(lambda: CompatWrapper(Counter(limit=1)))
    env.reset()
    _, _, terminated, truncated, info = env.step([0])
    assert (terminated[0], truncated[0], info["final_obs"][0].tolist()) == (False, True, [1, 1])


SHARED = Counter()


@pytest.mark.parametrize(
    ("env", "options", "error", "words"),
    [
        ("Pongg", {}, InputError, "Did you mean 'Pong'"),
        ("cartpole-v1", {}, InputError, "Did you mean 'CartPole-v1'"),
        ("Pendulum-v0", {}, InputError, "Did you mean 'Pendulum-v1'"),
        ("", {}, InputError, "Give a Gymnasium id"),
        ("a:b:c", {}, InputError, "module:id"),
        ("no_such_module:X-v0", {}, MissingPackageError, "PYTHONPATH"),
        ("Pendulum-v1", {"env_kwargs": {"gg": 1}}, InputError, "Did you mean 'g'"),
        ("Hopper-v5", {"env_kwargs": {"healthy_rewrd": 1}}, InputError, "mean 'healthy_reward'"),
        ("FrozenLake-v1", {"env_kwargs": {"map_name": "5x5"}}, InputError, "5x5"),
        (Counter, {"env_kwargs": {"colour": 1}}, InputError, "It takes: limit"),
        (Counter, {"env_kwargs": [1]}, InputTypeError, "env_kwargs must be a dict"),
        (Counter, {"num_envs": 0}, InputError, "num_envs must be at least 1"),
        (Counter, {"seed": -1}, InputError, "seed must be at least 0"),
        (Counter, {"render": True}, InputError, "cannot be rendered"),
        (SHARED, {"num_envs": 2}, InputError, "the same object twice"),
        (lambda: SHARED, {"num_envs": 2}, InputError, "same object twice"),
        (lambda: None, {}, InputTypeError, "got None"),
        (lambda size: None, {}, InputError, "size"),
    ],
)
def test_a_mistake_gets_a_short_error(env, options, error, words):
    with pytest.raises(error, match=words) as caught:
        make_env(env, **options)
    assert len(str(caught.value)) < 300


def test_a_bug_in_a_factory_keeps_its_own_error():
    with pytest.raises(ZeroDivisionError):
        make_env(lambda: 1 / 0)


@pytest.mark.parametrize(("package", "env"), [("mujoco", "Ant-v5"), ("Box2D", "LunarLander-v3")])
def test_without_its_package_the_error_names_the_extra(tmp_path, package, env):
    code = f"import sys; sys.modules[{package!r}] = None; import parl_algos.env as e; "
    last = python("-c", f"{code}e.make_env({env!r})", cwd=tmp_path, status=1).stderr.splitlines()[
        -1
    ]
    assert "MissingPackageError" in last and f'pip install ".[{package.lower()}]"' in last


def test_nothing_is_printed_or_written_and_paddle_stays_out(tmp_path):
    code = """
import sys, gymnasium
from parl_algos.env import make_env
cheetah = make_env(lambda: gymnasium.make("HalfCheetah-v5"))
games = [make_env("pong", render=True), make_env(lambda: gymnasium.make("ALE/Pong-v5"))]
for env in [cheetah, *games]:  # None is closed.
    env.reset()
    env.step(env.action_space.sample())
assert "paddle" not in sys.modules
print("unstable", file=sys.stderr)
cheetah.envs[0].unwrapped.data.qvel[:] = float("nan")
cheetah.step(cheetah.action_space.sample())
"""
    done = python("-c", code, cwd=tmp_path)
    assert done.stdout == ""
    assert done.stderr.startswith("unstable\nMuJoCo: Nan") and done.stderr.count("\n") == 2
    assert list(tmp_path.iterdir()) == []


def test_mujoco_is_left_for_a_factory_to_import_and_a_programs_own_handler_stays(tmp_path):
    code = """
import sys, gymnasium
from parl_algos.env import make_env
make_env(lambda: gymnasium.make("CartPole-v1"))
assert "mujoco" not in sys.modules
import mujoco
seen = []
mujoco.set_mju_user_warning(seen.append)
env = make_env("Hopper-v5")
env.reset()
env.envs[0].unwrapped.data.qvel[:] = float("nan")
env.step(env.action_space.sample())
assert "Nan" in seen[-1]
"""
    assert python("-c", code, cwd=tmp_path).stderr == ""


def test_is_atari():
    games = ["pong", "ale/pong-v5", "ale_py:ALE/Pong-v5", lambda: gymnasium.make("ALE/Pong-v5")]
    others = ["CartPole-v1", "Blackjack-v1", "Pongg", Counter, lambda size: None]
    assert [is_atari(env) for env in games + others] == [True] * 4 + [False] * 5
