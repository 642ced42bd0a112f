"""A mask is obeyed under any usual name and on every path, or refused with the cause."""

import functools
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import parl_algos
from parl_algos.agents import ReinforceAgent, RolloutAgent
from parl_algos.algorithms import A2C, PolicyGradient
from parl_algos.collect import Collector
from parl_algos.data import load_dataset, save_dataset
from parl_algos.env import check_env, make_env
from parl_algos.errors import InputError
from parl_algos.models import ActorCritic
from parl_algos.run import export
from tests.tasks import train
from tests.teams.toys import Relay

SHORT = {"steps": 40, "num_envs": 2, "hidden_sizes": 4}
FORMS = {
    "flags": lambda left: np.int8([job in left for job in range(4)]),
    "list": lambda left: sorted(left),
    "set": set,
    "array": lambda left: np.array(sorted(left), np.int64),
}


class Chores(gymnasium.Env):
    """Do three of four jobs, each once. It offers those left at ``place``, and raises on others."""

    action_space = spaces.Discrete(4)

    def __init__(self, place="info", name="action_masks", form="flags"):
        self.place, self.key, self.form = place, name, FORMS.get(form, form)
        self.observation_space = spaces.Box(0, 1, (1,))
        if place == "obs":
            parts = {"time": self.observation_space, name: spaces.MultiBinary(4)}
            self.observation_space = spaces.Dict(parts)
        if place == "method":
            setattr(self, name, lambda: self.form(self.left))

    def observe(self):
        time, offer = np.float32([len(self.left) / 4]), self.form(self.left)
        if self.place == "attribute":
            setattr(self, self.key, offer)
        obs = {"time": time, self.key: offer} if self.place == "obs" else time
        return obs, {self.key: offer} if self.place == "info" else {}

    def reset(self, *, seed=None, options=None):
        self.left = {0, 1, 2, 3}
        return self.observe()

    def step(self, action):
        self.left.remove(action)
        obs, info = self.observe()
        return obs, float(action), False, len(self.left) == 1, info


class WithProperty(Chores):
    def __init__(self):
        super().__init__("nowhere")

    @property
    def action_mask(self):
        return self.form(self.left)


class OldGym:
    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(4)

    def __init__(self):
        self.chores = Chores()

    def action_masks(self):
        return FORMS["flags"](self.chores.left)

    def reset(self):
        return self.chores.reset()[0]

    def step(self, action):
        obs, reward, _, done, _ = self.chores.step(action)
        return obs, reward, done, {"TimeLimit.truncated": done}


class FirstLegal:
    action_masks = needs_next_mask = True

    def act(self, obs, action_mask):
        return action_mask.argmax(axis=1)

    def to_env(self, action):
        return action

    def predict(self, obs, action_masks):
        return action_masks.argmax()


def assert_obeyed(vector):
    collector = Collector(vector, FirstLegal())
    steps = [collector.step()[0] for _ in range(6)]
    assert [step.action[0] for step in steps] == [0, 1, 2] * 2
    assert [step.extras["action_mask"][0].sum() for step in steps] == [4, 3, 2] * 2
    return [step.extras["next_action_mask"][0].sum() for step in steps]


def chores(*arguments):
    return functools.partial(Chores, *arguments)


@pytest.mark.parametrize(
    "env",
    [
        *(chores(place, "action_masks") for place in ("info", "obs", "attribute")),
        *(chores("method", name) for name in ("action_mask", "get_action_mask", "legal_actions")),
        *(chores("obs", name) for name in ("valid_action_mask", "avail_actions")),
        *(chores("info", "legal_actions", form) for form in ("list", "set", "array")),
        chores("attribute", "legal_moves", "list"),
        chores("method", "get_valid_actions", "list"),
        chores("method", "permitted_actions", "list"),
        chores("method", "action_mask_fn"),
        WithProperty,
        OldGym,
    ],
)
def test_each_way_to_offer_a_mask_is_obeyed(env):
    assert assert_obeyed(make_env(env, 2)) == [3, 2, 1] * 2
    assert check_env(env) == 15


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize(
    "env", [chores("info"), chores("obs"), chores("method", "legal_actions", "list")]
)
def test_a_users_own_vector_offers_masks_too(mode, env):
    next_legal = assert_obeyed(SyncVectorEnv([env] * 2, autoreset_mode=mode))
    # A method cannot be asked about a final state once the copy has been reset.
    is_lost = mode is AutoresetMode.SAME_STEP and env.args[0] == "method"
    assert next_legal == [3, 2, 4 if is_lost else 1] * 2


def test_a_vector_may_give_the_masks_of_all_copies_at_once():
    class Batched(gymnasium.vector.VectorWrapper):
        def action_masks(self):
            return [FORMS["flags"](copy.left) for copy in self.env.envs]

    assert assert_obeyed(Batched(SyncVectorEnv([chores("nowhere")] * 2))) == [3, 2, 1] * 2


@pytest.mark.slow
def test_a_users_own_processes_are_asked_for_masks():
    vector = AsyncVectorEnv([WithProperty])
    assert assert_obeyed(vector) == [3, 2, 1] * 2
    vector.close()


def test_a_list_counts_from_the_spaces_start():
    env = Chores("info", "legal_actions", lambda left: [7, 5])
    env.action_space = spaces.Discrete(4, start=5)
    env.step = lambda action: (np.float32([0]), float(action), True, False, {})

    class Summing:
        def predict(self, obs, action_mask):
            return action_mask @ [1, 2, 4, 8]  # 5 for the first and the third option.

    assert parl_algos.evaluate(Summing(), lambda: env, 1)["returns"] == [5]


@pytest.mark.parametrize(
    ("name", "form", "cause"),
    [
        ("legal_moves", lambda left: ["e2e4"], "neither a flag for each option"),
        ("legal_actions", lambda left: [0, 2, -1, -1], "neither a flag for each option"),
        ("legal_moves", lambda left: [(0, job) for job in left], "at step 1 .* gave none"),
        ("legal_mask", lambda left: None if len(left) == 4 else [1] * 4, "gave none"),
        ("invalid_action_mask", "flags", "may or may not say"),
        *((name, "flags", "may or may not say") for name in ("mask", "get_mask", "valid_mask")),
        ("illegal_actions", lambda left: sorted({0, 1, 2, 3} - left), "gave none"),
    ],
)
@pytest.mark.parametrize("place", ["info", "method"])
def test_an_offer_that_cannot_be_read_is_refused(place, name, form, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}.*action_masks=False"):
        check_env(chores(place, name, form))


def test_two_actions_make_a_list_of_both_ambiguous():
    def two(place):
        env = Chores(place, "valid_actions", lambda left: [0, 1])
        env.action_space = spaces.Discrete(2)
        return env

    with pytest.raises(InputError, match="may be flags or a list of actions"):
        check_env(lambda: two("info"))
    assert check_env(lambda: two("attribute"), 1, max_steps=1) == 1


def test_a_list_beneath_a_wrapper_that_changes_the_actions_is_refused():
    env = wrappers.TransformAction(
        Chores("method", "legal_actions", "list"), lambda action: action // 2, spaces.Discrete(8)
    )
    with pytest.raises(InputError, match=r"wrapper.* has since changed"):
        check_env(lambda: env)


class Reversed(gymnasium.ActionWrapper):
    def action(self, action):
        return 3 - action


class ReversedWithMasks(Reversed):
    def action_masks(self):
        return self.env.action_masks()[::-1]


@pytest.mark.parametrize("place", ["info", "obs", "method"])
def test_flags_beneath_a_wrapper_that_renumbers_the_actions_are_refused(place):
    with pytest.raises(InputError, match="the wrapper Reversed has since changed"):
        check_env(lambda: Reversed(Chores(place)))
    assert check_env(lambda: wrappers.TransformAction(Chores(place), int, None)) == 15
    assert check_env(lambda: ReversedWithMasks(Chores("method"))) == 15


@pytest.mark.parametrize(
    "wrapper",
    [
        wrappers.FlattenObservation,
        functools.partial(wrappers.FilterObservation, filter_keys=["time"]),
        functools.partial(wrappers.FrameStackObservation, stack_size=2),
    ],
)
def test_a_wrapper_that_hides_an_observations_mask_is_refused(wrapper):
    with pytest.raises(InputError, match=r"hidden or changed by the wrapper F\w+Observation"):
        check_env(lambda: wrapper(Chores("obs")))


def test_what_only_has_such_a_name_asks_for_no_mask(tmp_path):
    class Innocent(gymnasium.Wrapper):
        possible_actions = (0, 1)
        available_actions = ("left", "right")
        valid_moves = (-1, 1)
        mask = (1, 0)
        action_mask = False

        def get_available_actions(self):
            raise NotImplementedError

        def legal_actions(self, state):
            raise AssertionError

        def step(self, action):
            *result, _ = self.env.step(action)
            return *result, {"valid_actions": 3, "invalid_actions": 0, "mask": np.ones(4)}

    agent = train("a2c", "CartPole-v1", tmp_path, wrappers=[Innocent], **SHORT)
    assert agent.predict(np.zeros(4)) in (0, 1)


@pytest.mark.parametrize("algo", ["a2c", "reinforce"])
def test_a2c_and_reinforce_obey_masks_by_default(tmp_path, algo):
    train(algo, Chores, tmp_path, eval_every=20, **SHORT)
    assert train(algo, Chores, tmp_path, resume=True, steps=60).trained_with_masks


def test_agents_that_are_built_by_hand_obey_them_too():
    env = make_env(Chores, 2)
    both = env.single_observation_space, env.single_action_space
    for agent in (
        RolloutAgent(A2C(ActorCritic(*both)), *both, rollout_steps=5),
        ReinforceAgent(PolicyGradient(ActorCritic(*both), lr=1e-3), *both),
    ):
        collector = Collector(env, agent)
        for _ in range(8):
            collector.advance(0.0)
        assert agent.trained_with_masks


@pytest.mark.parametrize("algo", ["a2c", "dqn"])
def test_an_observations_own_mask_is_obeyed_on_every_path(tmp_path, algo):
    agent = train(algo, chores("obs"), tmp_path / "run", **SHORT)
    export(agent, tmp_path / "policy.safetensors")
    started = train(
        algo, chores("obs"), tmp_path / "next", init_from=tmp_path / "run", steps=2, num_envs=2
    )
    obs = {"time": np.ones((4, 1), np.float32), "action_masks": np.eye(4, dtype=np.int8)}
    for policy in (agent, parl_algos.load(tmp_path / "policy.safetensors"), started):
        for choose in (policy.predict, policy.sample):
            assert choose(obs).tolist() == [0, 1, 2, 3]
        assert policy.act(obs).action.tolist() == [0, 1, 2, 3]


def test_a_bare_predict_gets_masks_and_a_data_set_keeps_them(tmp_path):
    class Counting:
        def predict(self, obs):
            return int(4 - 4 * obs["time"][0])

    assert parl_algos.evaluate(FirstLegal(), Chores, 2)["returns"] == [3, 3]
    path = tmp_path / "rows.npz"
    parl_algos.evaluate(Counting(), chores("obs"), 1, record=path)
    rows = load_dataset(path)
    assert rows.extras["next_action_mask"].sum(axis=1).tolist() == [3, 2, 1]

    save_dataset(path, rows._replace(extras=()))  # Now only the observations hold the masks.
    agent = train("dqn", chores("obs"), tmp_path / "run", dataset=str(path), steps=1)
    (stored,) = agent.memory.sample_episodes(1)
    assert stored.extras["next_action_mask"].sum(axis=1).tolist() == [3, 2, 1]


class Listing(Relay):
    """Offers its agents' masks in another way."""

    def __init__(self, way):
        super().__init__()
        self.way = way
        if way == "method":
            self.action_mask = lambda agent: np.arange(self.action_space(agent).n) > 0

    def _observe(self, agents):
        obs, infos = super()._observe(agents)
        for agent, info in infos.items():
            mask = info.pop("action_mask")
            if self.way == "list":
                info["legal_moves"] = np.flatnonzero(mask) + self.action_space(agent).start
            elif self.way == "plural":
                info["action_masks"] = mask
        return obs, infos


@pytest.mark.parametrize("way", ["plural", "list", "method"])
def test_a_teams_masks_have_those_names_too(way):
    assert check_env(functools.partial(Listing, way)) == 25


@pytest.mark.parametrize("name", ["a2c-unset", "ppo-unreadable"])
def test_a_run_that_was_stored_without_them_goes_on_as_it_began(tmp_path, name):
    folder = shutil.copytree(
        Path(__file__).parents[1] / "fixtures/offers-v1" / name, tmp_path / "r"
    )
    algo = name.partition("-")[0]
    env, wrapped_in = "Taxi-v4", []
    if algo == "ppo":
        env, wrapped_in = "CartPole-v1", [Unreadable, wrappers.NormalizeReward]
    for steps in (24, 32):
        agent = parl_algos.train(
            algo, env, wrappers=wrapped_in, run_dir=folder, resume=True, steps=steps, progress=False
        )
        assert agent.run_config["steps"] == steps and not agent.trained_with_masks


class Unreadable(gymnasium.Wrapper):
    def legal_moves(self):
        return ["left"]
