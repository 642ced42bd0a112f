import numpy as np
import pytest

from parl_algos.env import check_env
from parl_algos.errors import InputError
from tests.env.toys import Counter, Walk


class Spoiled(Counter):
    """Puts ``value`` in one field of the result, at step 2 of episode 3."""

    def __init__(self, field, value):
        super().__init__()
        self.field, self.value = field, value

    def step(self, action):
        result = list(super().step(0))
        if self.obs.tolist() == [3, 2]:
            result[self.field] = self.value
        return tuple(result)


def test_sound_environments_pass_and_their_steps_are_counted():
    assert check_env("Pendulum-v1", episodes=2) == 400
    assert check_env(Walk) == 25
    assert check_env("pong", episodes=2, env_kwargs={"max_episode_steps": 10}) == 20
    assert check_env("CartPole-v1", seed=4) == check_env("CartPole-v1", seed=4)


def test_an_endless_episode_is_left():
    assert check_env("Pendulum-v1", 2, env_kwargs={"max_episode_steps": -1}, max_steps=250) == 500


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        (0, np.float32([1, -2]), r"observation\[1\] must be .* within \[0, inf\], got -2"),
        (0, np.float32([np.nan, 0]), r"observation\[0\] must be finite.*nan"),
        (0, np.float32([0, np.inf]), r"observation\[1\] must be finite"),
        (0, np.zeros(3, np.float32), r"observation must have the shape \(2,\), got \(3,\)"),
        (0, None, "observation must be a float32 array"),
        (1, np.nan, "reward must be a finite number, got nan"),
        (1, None, "reward must be a finite number"),
        (2, 0.5, "terminated must be a bool, got 0.5"),
        (3, "no", "truncated must be a bool"),
        (4, [], "info must be a dict"),
        (slice(2, 4), [], r"step must return \(observation, .*\), got 3 values"),
    ],
)
def test_the_first_fault_is_named_with_its_place(field, value, words):
    with pytest.raises(InputError, match=f"^copy 0, episode 3, step 2: {words}"):
        check_env(Spoiled, env_kwargs={"field": field, "value": value})


def test_a_fault_inside_a_nest_at_reset():
    class Wrong(Walk):
        def reset(self, *, seed=None, options=None):
            return {"at": np.zeros(1), "rest": (9,)}, {}

    with pytest.raises(InputError, match=r"step 0 \(reset\): observation\['rest'\]\[0\] .*got 9"):
        check_env(Wrong)
