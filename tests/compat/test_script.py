import textwrap

import pytest

from parl_algos.compat import run_script
from parl_algos.errors import InputError
from tests.env.processes import gym_python, python

RUN = (
    "import sys; from parl_algos.compat import run_script; run_script('main.py', sys.argv[1:], {})"
)


def run(tmp_path, code, *args, keywords="", **options):
    (tmp_path / "main.py").write_text(textwrap.dedent(code))
    return python("-c", RUN.format(keywords), *args, cwd=tmp_path, **options)


def test_it_runs_as_python_would(tmp_path):
    (tmp_path / "beside.py").write_text("WORD = 'found'")
    code = """
        import os, pickle, sys
        os.chdir("/")
        import beside
        class Mine: pass
        pickle.dumps(Mine())
        print(__name__, sys.argv[1:], beside.WORD, "paddle" in sys.modules)
        sys.exit(5)
    """
    done = run(tmp_path, code, "--seed", "a b", status=5)
    assert done.stdout == "__main__ ['--seed', 'a b'] found False\n"


def test_parl_is_this_package_and_paddles_scalars_are_as_they_were(tmp_path):
    code = """
        import sys, numpy as np, paddle, pytest
        import parl, parl.env.atari_wrappers, parl.utils.summary as curves
        import parl_algos
        from parl.utils import *
        from parl.utils.utils import check_model_method
        from parl_algos.compat import load_parl
        from parl_algos.errors import InputError, MissingPackageError

        assert parl.Model is parl_algos.Model and parl.algorithms.A2C is parl_algos.algorithms.A2C
        assert ReplayMemory is parl_algos.memory.ReplayMemory and curves.flush is summary.flush
        assert parl_algos.utils.summary.__name__ == "parl_algos.utils.summary"
        parl_algos.added_later = 7
        from parl import added_later

        for statement, name in [
            ("from parl import layers", "parl.layers"),
            ("from parl.algorithms import COMA", "parl.algorithms.COMA"),
            ("from parl.utils.logger import nothing", "parl.utils.logger.nothing"),
            ("import parl.env.multiagent_simple_env", "parl.env.multiagent_simple_env"),
        ]:
            with pytest.raises(MissingPackageError, match=f"does not provide {name}"):
                exec(statement)
        with pytest.raises(AttributeError, match="does not provide parl.algorithms.COMA"):
            parl.algorithms.COMA
        with pytest.raises(InputError, match="parl-algos run"):
            load_parl()
        files = [getattr(module, "__dict__", {}).get("__file__") for module in sys.modules.values()]
        assert not any("/site-packages/parl/" in str(file) for file in files), "needs no real PARL"

        loss = paddle.to_tensor([1.0, 4.0]).mean()
        assert loss.numpy()[0] == float(loss) == float(loss.numpy()) == loss.numpy() == 2.5
        assert f"{loss.numpy():.2f}" == "2.50" and paddle.to_tensor(loss.numpy()).shape == []
        assert float(paddle.ones([1])) == int(paddle.ones([1, 1])) == np.float(1)
        assert np.zeros(None).shape == () and np.zeros(shape=2, dtype=int).tolist() == [0, 0]
        with pytest.raises(IndexError):
            loss.numpy()[1]

        loader = paddle.io.DataLoader.from_generator(capacity=5)
        loader.set_batch_generator(lambda: ([np.full(2, i), np.ones(1)] for i in range(3)))
        assert [first.sum().item() for first, _ in loader()] == [0, 2, 4]
    """
    assert run(tmp_path, code).stderr == ""


def test_gym_is_gymnasium_with_its_old_habits(tmp_path):
    code = """
        import gym, gymnasium, numpy as np, pytest
        import gym.spaces.box
        from gym.envs.registration import register

        assert gym is gymnasium and gym.spaces.box.Box is gymnasium.spaces.Box
        assert gymnasium.spaces.__name__ == "gymnasium.spaces" and register is gym.register
        with pytest.raises(ImportError, match="legacy_gym=True"):
            import gym.wrappers.monitor

        env = gym.make("Pendulum-v0")
        start, info = env.reset(seed=4)
        assert len(env.step([0.0])) == 5 and env._max_episode_steps == 200
        assert gym.Wrapper(env).max_torque == 2
        env.seed(4)
        assert np.array_equal(env.reset(), start) and len(env.step([0.0])) == 4

        assert gym.make("HalfCheetah-v2").spec.id == "HalfCheetah-v4"
        assert type(gym.make("CartPole-v1").action_space.n) is int
        assert gym.make("CartPole-v0")._max_episode_steps == 200
        assert gym.make("PongNoFrameskip-v4").ale.lives() == 0
        with pytest.raises(gym.error.NameNotFound):
            gym.make("Nothing-v0")
    """
    done = run(tmp_path, code)
    assert "Gymnasium has no Pendulum-v0; using Pendulum-v1" in done.stderr
    assert not (tmp_path / "MUJOCO_LOG.TXT").exists()


OLD_ENV = """
class Old(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    def reset(self): return 0
gym.register("Old-v0", Old)
gym.make("Old-v0").reset()
"""


@pytest.mark.parametrize(
    ("code", "is_cured"),
    [
        ("env.reset(); obs, reward, done, info = env.step(0)", True),
        ("obs = env.reset(); obs.reshape(1, -1)", True),
        ("gym.GoalEnv", True),
        (OLD_ENV, True),
        ("obs, info = env.reset(); obs.reshape(3)", False),
    ],
    ids=["step", "reset", "name", "own environment", "another fault"],
)
def test_an_error_that_the_old_gym_would_cure_says_so(tmp_path, code, is_cured):
    errors = run(tmp_path, f"import gym\nenv = gym.make('CartPole-v1')\n{code}", status=1).stderr
    assert "Traceback" in errors
    assert ("--legacy-gym" in errors.splitlines()[-1]) == is_cured


def test_spawned_workers_get_the_same_imports(tmp_path):
    code = """
        import multiprocessing, gym

        def work():
            print(gym.__name__)

        if __name__ == "__main__":
            worker = multiprocessing.get_context("spawn").Process(target=work)
            worker.start()
            worker.join()
    """
    assert run(tmp_path, code).stdout == "gymnasium\n"


@pytest.mark.slow
def test_an_installed_gym_is_used_only_when_asked_for(tmp_path):
    code, options = "import gym; print(gym.__name__)", {"executable": gym_python("0.26.2")}
    assert run(tmp_path, code, **options).stdout == "gymnasium\n"
    assert run(tmp_path, code, keywords="legacy_gym=True", **options).stdout == "gym\n"


def test_mistakes(tmp_path, parl):
    with pytest.raises(InputError, match="no script"):
        run_script(tmp_path / "absent.py")
    with pytest.raises(InputError, match="another 'parl'"):
        run_script(__file__)


def test_a_program_that_seeds_numpy_paddle_and_its_environment_repeats(tmp_path):
    code = """
        import gym, numpy as np, paddle, parl
        from parl.env.mujoco_wrappers import wrap_rms
        from parl.utils import ReplayMemory
        from parl_algos.models import ActorQCritic

        def program():
            memory = ReplayMemory(50, 3, 1)  # Some programs seed only afterwards.
            np.random.seed(0)
            paddle.seed(0)
            env = wrap_rms(gym.make("Pendulum-v1"), 0.99)
            env.seed(0)
            model = ActorQCritic(env.observation_space, env.action_space, (4,), seed=0)
            algorithm = parl.algorithms.TD3(model, 0.99, 0.005, 1e-3, 1e-3)
            obs = env.reset()
            for _ in range(20):
                action = env.action_space.sample() / 4 + np.random.uniform(-0.5, 0.5)
                next_obs, reward, done, _ = env.step(action)
                memory.append(obs, action, reward, next_obs, done)
                obs = next_obs
            batch = [paddle.to_tensor(column, "float32") for column in memory.sample_batch(8)]
            algorithm.learn(*batch)
            return model.get_weights()

        np.testing.assert_equal(program(), program())
    """
    run(tmp_path, code)
