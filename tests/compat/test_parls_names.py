"""The thin adapters that PARL's examples use."""

import gymnasium
import numpy as np
from numpy.testing import assert_allclose

from parl_algos.env import is_gym_version_ge
from parl_algos.env.mujoco_wrappers import get_ob_rms, wrap_rms
from parl_algos.utils import ReplayMemory


class Counting(gymnasium.Env):
    """Observes 0, 2, 4, and pays 1 and then 3; that is its time limit."""

    observation_space = action_space = gymnasium.spaces.Box(-9, 9, (1,))

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.float32([2 * self.steps]), 2.0 * self.steps - 1, False, self.steps == 2, {}


def test_wrap_rms_by_hand():
    env = wrap_rms(Counting(), gamma=1.0)
    env.reset()
    assert_allclose(env.step([0])[0], [1], rtol=1e-3)
    obs, reward, done, info = env.step([0])
    assert_allclose([*obs, reward], [2 / np.std([0, 2, 4]), 3 / np.std([1, 4])], rtol=1e-3)
    assert (done, info["bad_transition"], info["episode"]["r"], info["episode"]["l"]) == (
        1,
        1,
        4,
        2,
    )

    tested = wrap_rms(Counting(), 1.0, test=True, ob_rms=get_ob_rms(env))
    for _ in range(2):
        assert_allclose(tested.reset(), [-2 / np.std([0, 2, 4])], rtol=1e-3)
        assert tested.step([0])[1] == 1
    assert wrap_rms(Counting(), 1.0, test=True).reset() == [0]
    assert get_ob_rms(Counting()) is None


def test_versions_compare_as_numbers():
    assert is_gym_version_ge("0.26.0")
    assert is_gym_version_ge(gymnasium.__version__)
    assert not is_gym_version_ge("1.100")


def test_a_memory_takes_parls_keyword_and_parls_name_for_its_file(tmp_path):
    memory, other = ReplayMemory(4, 1, 1), ReplayMemory(4, 1, 1)
    memory.append([1.0], [0.5], 2.0, [3.0], False)
    memory.save(pathname=tmp_path / "x")
    other.load(pathname=tmp_path / "x.npz")
    assert other.sample_batch(1)[2] == [2]
