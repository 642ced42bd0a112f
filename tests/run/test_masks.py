"""``Jobs`` and ``Match`` raise on any illegal action, so to get through is to keep the masks."""

import functools
import json

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import parl_algos
from parl_algos.data import load_dataset
from parl_algos.errors import InputError
from tests.tasks import ACTION_SPACES, Counter, Jobs, Match, same_weights, train

SHORT = {"steps": 96, "num_envs": 2, "hidden_sizes": 8}
PPO = {**SHORT, "rollout_steps": 8, "epochs": 2}
SETTINGS = {
    "ppo": PPO,
    "a2c": SHORT,
    "reinforce": SHORT,
}


@pytest.mark.slow
@pytest.mark.parametrize("algo", SETTINGS)
@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("offer", ["info", "obs", "method"])
def test_a_masked_task_trains_evaluates_and_loads(tmp_path, algo, recurrent, offer):
    env = functools.partial(Jobs, offer)
    train(algo, env, tmp_path, recurrent=recurrent, eval_every=50, **SETTINGS[algo])
    agent = parl_algos.load(tmp_path, checkpoint="best")
    for deterministic in (True, False):
        assert parl_algos.evaluate(agent, env, 4, 0, deterministic)["lengths"] == [5] * 4


@pytest.mark.parametrize("name", ACTION_SPACES)
def test_every_space_can_be_masked(tmp_path, name):
    env = functools.partial(Match, ACTION_SPACES[name], masked=True)
    assert train("ppo", env, tmp_path, eval_every=50, **PPO).trained_with_masks


@pytest.mark.slow
@pytest.mark.parametrize("where", [{"collectors": 2}, {"subprocesses": True}])
@pytest.mark.parametrize(
    "env",
    [functools.partial(Jobs, "method"), functools.partial(Match, ACTION_SPACES["dict"], True)],
)
def test_other_processes_give_the_same_run(tmp_path, where, env):
    here = train("ppo", env, tmp_path / "here", recurrent=True, **PPO)
    there = train("ppo", env, tmp_path / "there", recurrent=True, **PPO, **where)
    assert same_weights(here.get_weights(), there.get_weights())


def test_ppo_learns_a_masked_task(tmp_path):
    agent = train("ppo", Jobs, tmp_path, steps=12_000)
    # Any fixed order scores 5 on average, and the heaviest job first 6.67.
    assert parl_algos.evaluate(agent, Jobs, 300)["mean_return"] > 6


def test_predict_takes_a_mask_for_one_observation_or_a_batch(tmp_path):
    agent, obs = train("ppo", Jobs, tmp_path, **PPO), np.ones(5)
    for choose in (agent.predict, agent.sample):
        with pytest.raises(InputError, match=r"trained with action masks.*Pass action_mask="):
            choose(obs)
    assert agent.predict(obs, action_mask=(0, 0, 0, 1, 0)) == 3
    assert agent.predict([obs] * 5, action_mask=np.eye(5)).tolist() == [0, 1, 2, 3, 4]
    assert set(agent.sample([obs] * 200, action_mask=[[True, 0, 0, 0, 1]] * 200)) == {0, 4}
    for batch, mask, message in [
        (obs, [1, 1], r"action_mask must have shape \(5,\).* got \(2,\)"),
        ([obs] * 2, [1] * 5, r"shape \(2, 5\)"),
        ([obs] * 2, [[1] * 5, [0] * 5], "no legal action in row 1"),
        (obs, [0, 1, 2, 3, 4], "must hold true or 1"),
        (obs, [0, -np.inf, 0, 0, 0], "must hold true or 1"),
        (obs, "11111", "must hold true or 1"),
    ]:
        with pytest.raises(InputError, match=message):
            agent.predict(batch, action_mask=mask)


def test_predict_uses_the_mask_inside_an_observation(tmp_path):
    agent = train("ppo", functools.partial(Jobs, "obs"), tmp_path, **PPO)
    obs = {"weights": np.ones((5, 5)), "action_mask": np.eye(5)}
    assert agent.predict(obs).tolist() == [0, 1, 2, 3, 4]


def test_a_mask_may_come_in_parts_as_gymnasium_takes_it(tmp_path):
    agent = train("ppo", functools.partial(Match, ACTION_SPACES["dict"]), tmp_path, **PPO)
    parts = {"aim": ([0, 1, 1, 0], None), "move": (np.int8([0, 0, 1]), np.int8([1, 0]))}
    for mask in (parts, [0, 0, 1, 1, 0, 0, 1, 1, 0]):
        action = agent.sample([1], action_mask=mask)
        assert (action["move"].tolist(), action["aim"][0].tolist()) == ([2, 0], [1, 0])
    with pytest.raises(InputError, match=r"no legal action for action\['move'\]\[1\]"):
        agent.predict([1], action_mask=[0, 0, 1, 0, 0, 0, 1, 1, 0])


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        # The lengths add up to the right total.
        ({"move": ([1, 1], [1, 1, 1])}, r"part 0 of part 'move' of action_mask .*\(3,\).*\(2,\)"),
        ({"move": [1] * 7, "aim": ([1, 1], None)}, r"part 'move' .*\(5,\).*\(7,\)"),
        ({"move": ([1] * 5,)}, r"must have the parts \[0, 1\] .* got \[0\]"),
        ({"aim": ([1, 1], None)}, "a flag for 0 and a flag for 1 in each bit"),
        ({"mvoe": [1] * 5}, r"the parts \['move', 'aim'\] .* got \['move', 'aim', 'mvoe'\]"),
    ],
)
def test_each_part_of_a_mask_is_held_to_its_own_size(tmp_path, mask, message):
    agent = train("ppo", functools.partial(Match, ACTION_SPACES["dict"]), tmp_path, **PPO)
    sound = {"move": [1] * 5, "aim": ([1] * 4, None)}
    with pytest.raises(InputError, match=message):
        agent.predict([1], action_mask={**sound, **mask})


class Spoiled(gymnasium.Wrapper):
    """Offers ``mask``, or none, at one step of each episode."""

    def __init__(self, mask, step=2):
        super().__init__(Jobs())
        self.mask, self.at = mask, step

    def reset(self, **options):
        self.steps = 0
        return self._spoil(*self.env.reset(**options))

    def step(self, action):
        self.steps += 1
        obs, *rest, info = self.env.step(action)
        return obs, *rest, self._spoil(obs, info)[1]

    def _spoil(self, obs, info):
        if self.steps != self.at:
            return obs, info
        return obs, {} if self.mask is None else {"action_mask": self.mask}


@pytest.mark.parametrize(
    ("mask", "step", "message"),
    [
        (np.ones(4), 2, r"info\['action_mask'\] of copy 0 at step 2 .* shape \(5,\).* got \(4,\)"),
        (np.ones(1), 0, r"at step 0 .* got \(1,\)"),
        (np.zeros(5), 3, "of copy 0 at step 3 of its episode has no legal action"),
        (None, 2, "at step 2 of its episode is missing"),
        (None, 0, "gave none when it was reset"),
    ],
)
def test_a_bad_mask_is_named(tmp_path, mask, step, message):
    with pytest.raises(InputError, match=message):
        train("ppo", lambda: Spoiled(mask, step), tmp_path, **PPO)


@pytest.mark.slow
def test_a_collector_names_the_copy_by_its_number_in_the_run(tmp_path):
    class SpoiledBySeed(Spoiled):
        def reset(self, *, seed=None, options=None):
            self.at = 2 if seed == bad_seed else -1
            return super().reset(seed=seed, options=options)

    seeds = []

    class Watched(Jobs):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed, options=options)

    train("ppo", Watched, tmp_path / "seeds", **{**PPO, "num_envs": 4})
    bad_seed = seeds[3]
    with pytest.raises(InputError, match="of copy 3 at step 2"):
        env = lambda: SpoiledBySeed(np.zeros(5))  # noqa: E731
        train("ppo", env, tmp_path / "run", collectors=2, **{**PPO, "num_envs": 4})


@pytest.mark.parametrize("final", [None, np.zeros(5), "anything"])
def test_the_mask_of_a_terminal_state_does_not_matter(tmp_path, final):
    assert train("ppo", lambda: Spoiled(final, 5), tmp_path, **PPO).trained_with_masks


def test_a_run_stored_without_the_setting_goes_on_without_masks(tmp_path):
    train("a2c", "Taxi-v4", tmp_path, action_masks=False, **SHORT)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["action_masks"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert not train("a2c", "Taxi-v4", tmp_path, resume=True, steps=200).trained_with_masks


def test_masks_can_be_turned_off_and_continuous_actions_ignore_them(tmp_path):
    with pytest.raises(ValueError, match="done already"):
        train("ppo", Jobs, tmp_path / "off", action_masks=False, **PPO)

    class Offering(Counter):
        def action_masks(self):
            raise AssertionError

    env = functools.partial(Offering, action_space=spaces.Box(-1, 1, (1,)))
    agent = train("ppo", env, tmp_path / "box", **PPO)
    with pytest.raises(InputError, match="action_mask needs discrete actions"):
        agent.predict([0, 0], action_mask=[1])


def test_evaluation_refuses_missing_masks_and_records_those_it_has(tmp_path, caplog):
    agent = train("ppo", Jobs, tmp_path / "run", **PPO)
    parl_algos.evaluate(agent, Jobs, 1, record=tmp_path / "played.npz")
    masks = load_dataset(tmp_path / "played.npz").extras["action_mask"]
    assert masks.sum(1).tolist() == [5, 4, 3, 2, 1] and not caplog.records
    with pytest.raises(InputError, match="trained with action masks"):
        parl_algos.evaluate(agent, functools.partial(Jobs, "nowhere", limit=1), 1)


def test_a_dict_action_comes_in_the_order_of_its_space(tmp_path):
    orders = set()

    class Watched(gymnasium.Wrapper):
        def step(self, action):
            orders.add(tuple(action))
            return self.env.step(action)

    agent = train("ppo", lambda: Watched(Match(ACTION_SPACES["dict"])), tmp_path, **PPO)
    assert orders == {("move", "aim")} == {tuple(agent.predict([1]))}
