import gymnasium
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from parl_algos.env import make_env
from parl_algos.env.atari import find_game
from parl_algos.errors import InputError, UserError


@pytest.mark.parametrize(
    ("name", "game"),
    [
        ("pong", ("pong", 0)),
        ("PONG", ("pong", 0)),
        ("PongNoFrameskip-v4", ("pong", 0)),
        ("pongnoframeskip-v4", ("pong", 0)),
        ("ALE/Pong-v5", ("pong", 0.25)),
        ("PongNoFrameskip-v0", ("pong", 0.25)),
        ("space_invaders", ("space_invaders", 0)),
        ("SpaceInvaders", ("space_invaders", 0)),
        ("ale/mspacman-v5", ("ms_pacman", 0.25)),
        ("Blackjack-v1", None),
    ],
)
def test_names(name, game):
    assert find_game(name) == game


def play(name, steps, **options):
    with make_env(name, 2, **options) as env:
        env.reset()
        return np.array([env.step(env.action_space.sample())[0] for _ in range(steps)])


def test_the_seed_decides_the_games_and_the_threads_do_not():
    plain = play("pong", 40, seed=1, threads=1)
    assert (plain.shape, plain.dtype) == ((40, 2, 4, 84, 84), np.uint8)
    assert_array_equal(plain, play("PongNoFrameskip-v4", 40, seed=1, threads=2))
    assert not np.array_equal(plain, play("ALE/Pong-v5", 40, seed=1))


def test_seeding_again_replays_the_same_games():
    with make_env("ALE/Breakout-v5", 2) as env:
        games = []
        for _ in range(2):
            env.reset(seed=2**40)
            games.append([env.step(env.action_space.sample())[0] for _ in range(60)])
    assert_array_equal(*games)


def test_a_lost_life_does_not_end_the_game_and_scores_are_true():
    with make_env("SpaceInvaders", seed=0) as env:
        lives, rewards, over = [env.reset()[1]["lives"][0]], set(), False
        while not over:
            _, reward, (over,), _, info = env.step(env.action_space.sample())
            rewards.add(reward[0])
            if info["lives"][0] != lives[-1]:
                lives.append(info["lives"][0])
    assert lives[:3] == [3, 2, 1] and lives[-1] == 3
    assert max(rewards) >= 5


def test_a_time_limit_gives_the_true_final_observation():
    cut = make_env("pong", seed=0, env_kwargs={"max_episode_steps": 30})
    whole = make_env("pong", seed=0)
    cut.reset(), whole.reset()
    steps = [(cut.step([2]), whole.step([2])) for _ in range(32)]
    assert [t for t, (step, _) in enumerate(steps) if step[3][0]] == [29]
    (obs, _, terminated, _, info), (true_obs, *_) = steps[29]
    assert not terminated[0] and info["_final_obs"][0]
    assert_array_equal(info["final_obs"][0, :3], true_obs[0, :3])
    # ALE stops inside the step that reaches the limit, so the ball is drawn a little short.
    assert (info["final_obs"][0, 3] != true_obs[0, 3]).mean() < 0.01
    assert not np.array_equal(obs, true_obs)


def test_breakout_starts_with_the_ball_in_play():
    with make_env("breakout", 4, seed=0) as env:
        env.reset()
        lives = [env.step([0] * 4)[4]["lives"] for _ in range(60)]
    assert (lives[-1] == 4).all()


def test_misuse_raises_instead_of_hanging():
    env = make_env("pong", 2)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step([0, 0])
    env.reset()
    for actions in ([0, 6], [-1, 0], [0], [0.5, 1.0], [[0], [1]]):
        with pytest.raises(InputError, match=r"2 values from Discrete\(6\)"):
            env.step(actions)
    assert env.step(np.uint8([5, 0]))[0].shape == (2, 4, 84, 84)
    assert env.load_state_dict(env.state_dict()) is None
    env.close()
    with pytest.raises(gymnasium.error.ClosedEnvironmentError):
        env.step([0, 0])
    assert gymnasium.vector.VectorEnv.metadata == {}


def test_options_are_passed_on():
    options = {"img_height": 42, "stack_num": 2, "full_action_space": True}
    with make_env("pong", env_kwargs=options) as env:
        assert env.reset()[0].shape == (1, 2, 42, 84) and env.single_action_space.n == 18


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"frame_skip": 2}, "Did you mean 'frameskip'"),
        ({"stack_num": 0}, "at least 1"),
        ({"grayscale": "no"}, "true or false"),
        ({"repeat_action_probability": 2}, "at most 1"),
        ({"episodic_life": True}, "games are whole"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(UserError, match=words):
        make_env("pong", env_kwargs=options)


def test_rendering_shows_the_very_game_that_is_observed():
    options = {"seed": 3, "env_kwargs": {"max_episode_steps": 50}}
    shown, plain = (
        make_env("ALE/Pong-v5", render=True, **options),
        make_env("ALE/Pong-v5", **options),
    )
    shown.reset(), plain.reset()
    paddles = []
    for t in range(120):  # Through two resets, with sticky actions.
        actions = plain.action_space.sample()
        obs = shown.step(actions)[0]
        assert_array_equal(obs, plain.step(actions)[0])
        (screen,) = shown.render()
        # The height of the player's paddle, by its green on the screen and its light in the frame.
        on_screen = np.flatnonzero(screen[35:193, 141, 1] > 150) + 35.5
        observed = np.flatnonzero(obs[0, -1, 14:77, 74] > 115) + 14.5
        if t % 50 > 15 and len(on_screen) and len(observed):
            paddles.append((on_screen.mean(), observed.mean() * 2.5))
    assert (screen.shape, screen.dtype, shown.metadata["render_fps"]) == (
        (210, 160, 3),
        "uint8",
        15,
    )
    assert len(paddles) > 40 and np.ptp(paddles) > 40
    assert np.abs(np.diff(paddles)).max() < 3
