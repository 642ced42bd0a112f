import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal

import parl_algos
from parl_algos.env import ActionMappingWrapper, CompatWrapper, VectorEnv
from parl_algos.env.atari_wrappers import MonitorEnv, get_wrapper_by_cls, wrap_deepmind
from parl_algos.errors import InputError
from tests.env.toys import Counter


class Echo(Counter):
    def __init__(self, low=(0, -4), high=(10, 0)):
        super().__init__()
        self.action_space = spaces.Box(np.float32(low), np.float32(high))

    def step(self, action):
        return action, 0.0, False, False, {}


def test_compat_wrapper_gives_four_values_and_marks_only_a_pure_time_limit():
    env = CompatWrapper(CompatWrapper(Counter(limit=2)))
    ends = []
    for actions in ([1], [0, 0], [0, 1]):
        assert env.reset()[1] == 0
        dones, infos = zip(*(env.step(action)[2:] for action in actions), strict=True)
        assert dones == (False,) * (len(actions) - 1) + (True,)
        ends.append(infos[-1].get("TimeLimit.truncated", False))
    assert ends == [False, True, False]


def test_a_seed_holds_for_one_reset():
    env = ActionMappingWrapper(CompatWrapper(gymnasium.make("Pendulum-v1")))
    runs = []
    for _ in range(2):
        env.seed(np.int64(3))
        runs.append(np.concatenate([env.reset(), env.reset(), env.action_space.sample()]))
    assert_array_equal(*runs)
    assert_array_equal(runs[0][:3], gymnasium.make("Pendulum-v1").reset(seed=3)[0])
    assert not np.array_equal(runs[0][:3], runs[0][3:6])


def test_attributes_show_through_and_are_set_where_they_live():
    env = ActionMappingWrapper(CompatWrapper(gymnasium.make("Pendulum-v1")))
    env.reset(), env.step([0.0])
    assert (env._max_episode_steps, env._elapsed_steps, env.g) == (200, 1, 10)
    assert env.spec.id == "Pendulum-v1" and not hasattr(env, "lives")
    env.set_wrapper_attr("g", 2.0)
    assert env.unwrapped.g == 2
    assert env.render(mode="rgb_array").shape == (500, 500, 3)


@pytest.mark.parametrize(("wrap", "values"), [(lambda env: env, 5), (CompatWrapper, 4)])
def test_actions_are_mapped_to_each_dimensions_bounds(wrap, values):
    env = ActionMappingWrapper(wrap(Echo()))
    assert env.action_space == spaces.Box(-1, 1, (2,))
    assert len(env.step(np.zeros(2))) == values
    assert env.step(np.zeros(2))[0].tolist() == [5, -2]
    assert env.step([1.0000001, -1.5])[0].tolist() == [10, -4]
    with pytest.raises(InputError, match=r"shape \(2,\), got \(3,\)"):
        env.step(np.zeros(3))


@pytest.mark.parametrize("env", [Counter(), Echo(high=(1, np.inf))], ids=["discrete", "unbounded"])
def test_actions_that_cannot_be_mapped(env):
    with pytest.raises(InputError, match=r"got (Discrete|Box).*A2C"):
        ActionMappingWrapper(env)


def test_the_vector_of_lists_resets_what_is_done():
    monitor = MonitorEnv(CompatWrapper(Counter()))
    env = VectorEnv([Counter(), monitor])
    env.reset()
    obs, rewards, dones, infos = env.step([0, 1])
    assert_array_equal(obs, [[1, 1], [2, 0]])
    assert (rewards, dones, infos[1]["final_obs"].tolist()) == ([7.5] * 2, [False, True], [1, 1])
    env.step([0, 0]), env.step([0, 1])
    assert list(monitor.next_episode_results()) == [(7.5, 1), (15, 2)]
    assert list(monitor.next_episode_results()) == []
    with pytest.raises(InputError, match="length 2, got 1"):
        env.step([0])


def test_deepmind_lives_are_episodes_and_the_monitor_has_whole_true_scores():
    game = gymnasium.make("SpaceInvadersNoFrameskip-v4")
    truth = gymnasium.wrappers.RecordEpisodeStatistics(game)
    env = wrap_deepmind(truth, dim=42, obs_format="NCHW", test=True, test_episodes=1)
    env.seed(0)
    obs, rewards, lives = env.reset(), set(), 0
    assert obs in env.observation_space and obs.shape == (4, 42, 42)
    while not env.get_real_done():
        _, reward, done, _ = env.step(env.action_space.sample())
        rewards.add(reward)
        if done:
            lives += 1
            env.reset()
    assert lives == 3 and rewards == {0, 1}
    assert env.get_eval_rewards() == list(truth.return_queue) and truth.return_queue[0] >= 10
    assert get_wrapper_by_cls(env, MonitorEnv).get_episode_lengths() == list(truth.length_queue)
    assert get_wrapper_by_cls(env, ActionMappingWrapper) is None


@pytest.mark.parametrize("name", ["PongNoFrameskip-v4", "ALE/Pong-v5"])
def test_deepmind_steps_last_four_frames_and_stack_the_newest_last(name):
    env = wrap_deepmind(gymnasium.make(name))
    env.reset(seed=0)
    before, frame = env.step(2)[0], env.ale.getEpisodeFrameNumber()
    after = env.step(2)[0]
    assert after.shape == (84, 84, 4) and env.ale.getEpisodeFrameNumber() == frame + 4
    assert_array_equal(after[..., :3], before[..., 1:])


def test_deepmind_frames_are_area_means_of_the_grey_screen():
    env = wrap_deepmind(gymnasium.make("ALE/Breakout-v5"), framestack=False)
    frame = env.reset(seed=0)
    grey = env.ale.getScreenRGB() @ [0.299, 0.587, 0.114]
    # 420 and 3360 are multiples of 84, so blocks of the enlarged screen are the exact areas.
    means = grey.repeat(2, 0).repeat(21, 1).reshape(84, 5, 84, 40).mean((1, 3))
    assert frame.std() > 20 and np.abs(frame - means).max() <= 1


def test_deepmind_refuses_other_environments_and_formats():
    with pytest.raises(InputError, match="must be an Atari game"):
        wrap_deepmind(Counter())
    with pytest.raises(InputError, match="obs_format"):
        wrap_deepmind(Counter(), obs_format="CHW")


def test_a_parl_name_that_is_lacking_says_so():
    with pytest.raises(AttributeError, match=r"does not provide parl\.env\.multiagent_simple_env"):
        _ = parl_algos.env.multiagent_simple_env
