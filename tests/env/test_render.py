import ctypes.util

import gymnasium
import numpy as np
import pytest

from parl_algos.env import make_env
from tests.env.processes import python

HEADLESS = {"DISPLAY": None, "WAYLAND_DISPLAY": None, "MUJOCO_GL": None, "SDL_VIDEODRIVER": None}
DRAW = """
import sys
from parl_algos.env import make_env
env = make_env(sys.argv[1], 2, seed=0, render=True)  # Never closed.
env.reset()
first, second = env.render()
print(first.shape, first.dtype, (first != second).any(), env.metadata["render_fps"])
"""


def test_classic_control_draws_each_copy_and_prints_nothing_else(tmp_path):
    done = python("-c", DRAW, "Pendulum-v1", cwd=tmp_path, **HEADLESS)
    assert (done.stdout, done.stderr) == ("(500, 500, 3) uint8 True 30\n", "")


def test_a_factory_need_not_ask_for_frames_and_rendering_changes_no_start():
    with make_env(lambda: gymnasium.make("CartPole-v1"), seed=0, render=True) as env:
        assert np.array_equal(env.reset()[0], make_env("CartPole-v1", seed=0).reset()[0])
        assert env.render()[0].shape == (400, 600, 3)


def test_without_pygame_the_error_names_the_extra(tmp_path):
    code = "import sys; sys.modules['pygame'] = None" + DRAW
    last = python("-c", code, "CartPole-v1", cwd=tmp_path, status=1).stderr.splitlines()[-1]
    assert "MissingPackageError" in last and 'pip install ".[video]"' in last


@pytest.mark.skipif(
    not any(map(ctypes.util.find_library, ("EGL_mesa", "OSMesa"))), reason="needs Mesa's OpenGL"
)
def test_mujoco_finds_a_backend(tmp_path):
    done = python("-c", DRAW, "InvertedPendulum-v5", cwd=tmp_path, **HEADLESS)
    assert (done.stdout, done.stderr) == ("(480, 480, 3) uint8 True 25\n", "")


@pytest.mark.parametrize("backend", ["glfw", "nonsense"])
def test_the_users_backend_is_kept_and_its_failure_explained(tmp_path, backend):
    variables = {**HEADLESS, "MUJOCO_GL": backend}
    done = python("-c", DRAW, "InvertedPendulum-v5", cwd=tmp_path, status=1, **variables)
    last = done.stderr.splitlines()[-1]
    assert "MissingPackageError" in last and f"MUJOCO_GL={backend}. Unset it" in last
