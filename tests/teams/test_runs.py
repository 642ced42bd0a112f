"""Runs with several agents do all that a run with one does."""

import csv
import functools
import json
import sys
import types

import gymnasium
import numpy as np
import paddle
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import parl_algos
from parl_algos._base.nest import named_leaves
from parl_algos.cli import main
from parl_algos.errors import InputError, InputTypeError
from parl_algos.run import export
from tests.algorithms_in_small import small_run
from tests.collect.test_processes import InProcessWorker
from tests.tasks import Crash, crash_at, train
from tests.teams.toys import Relay, RelayWithState

TEAMS = ("mappo", "maddpg", "qmix")
RETURNS = {"early": 4.0, "late": -9.0, "steady": 5.0}


def run(algo, folder, env=RelayWithState, **settings):
    defaults = {**small_run(algo, folder)[1], "steps": 64, "normalize_obs": True}
    defaults["env_kwargs"] = {"continuous": algo != "qmix"}
    return train(algo, env, folder, **{**defaults, **settings})


def table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module", params=TEAMS)
def agent(request, tmp_path_factory):
    return run(request.param, tmp_path_factory.mktemp(request.param), eval_every=64)


def act(agent, obs, **options):
    chosen = agent.predict(obs, **options)
    return chosen[0] if agent.state_size else chosen


def test_curves_and_evaluations_have_the_mean_and_each_agents_return(agent, tmp_path):
    episodes, (evaluation,) = (table(agent.run_dir / n) for n in ("metrics.csv", "evaluations.csv"))
    assert len(episodes) == 12
    for row in [*episodes, evaluation]:
        assert {name: float(row[f"return/{name}"]) for name in RETURNS} == RETURNS
        assert float(row.get("episode_return") or row["mean_return"]) == pytest.approx(0, abs=1e-9)
    options = {"env_kwargs": agent.run_config["env_kwargs"], "video": tmp_path / "game.gif"}
    for deterministic in (True, False):
        scores = parl_algos.evaluate(agent, RelayWithState, 3, 0, deterministic, **options)
        assert scores["agent_returns"] == RETURNS
    assert options["video"].stat().st_size


def test_predict_acts_for_the_agents_that_it_is_given(agent):
    rng = np.random.default_rng(0)
    obs = {name: rng.uniform(1, 3, (50, 4 if name == "late" else 2)) for name in RETURNS}
    masks = {"steady": np.tile([0, 0, 1], (50, 1))}
    with pytest.raises(InputError, match="'early' was trained with action masks"):
        act(agent, obs, action_mask=masks)
    masks["early"] = np.ones((50, 3))
    own_mask = {}
    if isinstance(agent.action_space["late"], spaces.Discrete):
        masks["late"], own_mask["late"] = np.ones((50, 4)), np.ones(4)
    actions = act(agent, obs, action_mask=masks)
    assert (actions["steady"] == 2).all()
    alone = act(agent, {"late": obs["late"][7]}, action_mask=own_mask)
    assert list(alone) == ["late"]
    assert_allclose(alone["late"], actions["late"][7], atol=1e-5)
    with pytest.raises(InputError, match="'stranger', which was not declared"):
        agent.predict({"stranger": obs["late"]})
    with pytest.raises(InputTypeError, match="dict by agent"):
        agent.predict(obs["late"])


@pytest.mark.slow
def test_exports_act_on_the_agents_own_observations(agent, tmp_path):
    rng = np.random.default_rng(0)
    obs = {n: rng.uniform(1, 3, (5, 4 if n == "late" else 2)).astype("float32") for n in RETURNS}
    mask = np.ones((5, agent.as_actor().head.mask_size), bool)
    expected = act(agent, obs, action_mask=mask)
    export(agent, tmp_path / "policy.safetensors")
    assert b"/moments/mean." not in (tmp_path / "policy.safetensors").read_bytes()
    from_file = act(parl_algos.load(tmp_path / "policy.safetensors"), obs, action_mask=mask)

    inputs = {f"obs.{name}": value for name, value in obs.items()}
    if agent.state_size:
        inputs["state"] = np.zeros((5, agent.state_size), np.float32)
    inputs["action_mask"] = mask
    export(agent, tmp_path / "graph")
    graphs = [paddle.jit.load(str(tmp_path / "graph"))(*map(paddle.to_tensor, inputs.values()))]
    if sys.version_info < (3, 13):
        import onnxruntime

        export(agent, tmp_path / "graph.onnx")
        graphs.append(onnxruntime.InferenceSession(tmp_path / "graph.onnx").run(None, inputs))
    for i, name in enumerate(RETURNS):
        assert_array_equal(from_file[name], expected[name])
        for outputs in graphs:
            assert_allclose(outputs[i], expected[name], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("collectors", [0, 2])
@pytest.mark.parametrize("algo", TEAMS)
def test_a_killed_run_resumes_bit_for_bit_with_every_optimiser(
    algo, collectors, tmp_path, monkeypatch
):
    monkeypatch.setattr("parl_algos.run.collectors.ProcessWorker", InProcessWorker)
    settings = {"checkpoint_every": 24, "collectors": collectors, "normalize_reward": True}
    settings |= {"max_policy_lag": 8} if collectors and algo != "mappo" else {}
    unbroken = run(algo, tmp_path / "a", Relay, **settings)
    with pytest.raises(Crash):
        run(algo, tmp_path / "b", Relay, callbacks=[crash_at(40)], **settings)
    resumed = run(algo, tmp_path / "b", Relay, resume=True, **settings)
    found, expected = (dict(named_leaves(each.state_dict())) for each in (resumed, unbroken))
    assert found.keys() == expected.keys()
    for name in found:
        assert_array_equal(found[name], expected[name], name)
    counts = [value for name, value in found.items() if name.endswith(".counts")]
    assert len(counts) == (6 if algo == "maddpg" else 1)
    assert all(min(each) > 0 for each in counts)


@pytest.mark.parametrize("algo", TEAMS)
def test_what_an_agent_sees_after_it_has_left_adds_nothing_to_any_loss(algo, tmp_path):
    class Haunted(Relay):
        def step(self, actions):
            obs, *rest = super().step(actions)
            if self.steps > 2:
                obs["early"] = np.float32([3, 1.5])
            return obs, *rest

    plain, haunted = (run(algo, tmp_path / env.__name__, env) for env in (Relay, Haunted))
    for name, weight in plain.get_weights().items():
        assert_array_equal(haunted.get_weights()[name], weight, name)


def test_mappo_bootstraps_each_agent_by_its_own_ending(tmp_path, monkeypatch):
    batches = []

    def note(self, batch):
        batches.append(batch)
        return parl_algos.algorithms.Update({})

    monkeypatch.setattr(parl_algos.algorithms.MAPPO, "update", note)
    monkeypatch.setattr(
        parl_algos.algorithms.MAPPO,
        "value",
        lambda _, obs, state: 0 * state[:, :1] + paddle.full([1, 3], 8.0),
    )
    settings = {"num_envs": 1, "rollout_steps": 5, "gamma": 0.5, "gae_lambda": 1.0}
    run("mappo", tmp_path, steps=5, normalize_reward=False, **settings)
    # Turns go by step, then by name. Early terminates; the others bootstrap from 8 at the limit.
    early, late, steady = [3, 2], [-4.25, -2.5, 1], [2.1875, 2.375, 2.75, 3.5, 5]
    expected = [turn for pair in zip([*early, *late], steady, strict=True) for turn in pair]
    assert_allclose(batches[0].returns, expected)


def test_mappo_shares_weights_among_equal_agents_and_can_keep_its_critics_local(tmp_path):
    obs = {name: paddle.ones([1, 4 if name == "late" else 2]) for name in RETURNS}
    for central in (True, False):
        model = run("mappo", tmp_path / str(central), steps=8, central_critic=central).alg.model
        assert [group.names for group in model.groups] == [["early", "steady"], ["late"]]
        first, second = (model.value(obs, paddle.full([1, 2], x)).numpy() for x in (0.0, 1.0))
        assert (first != second).all() if central else (first == second).all()


@pytest.mark.slow
def test_the_commands_take_a_module_of_pettingzoo(tmp_path, capsys, monkeypatch):
    pytest.importorskip("mpe2")
    monkeypatch.chdir(tmp_path)
    assert main(["train", "mappo", "mpe2.simple_spread_v1"]) == 2
    assert "Did you mean 'mpe2.simple_spread_v4'?" in capsys.readouterr().err
    env = "mpe2.simple_speaker_listener_v4"
    flags = "--steps 50 --num-envs 2 --rollout-steps 25 --eval-episodes 1"
    for seed in (0, 1):
        assert main(f"train mappo {env} {flags} --seed {seed} --run-dir seed-{seed}".split()) == 0
    assert main(["eval", "seed-1", "--episodes", "1", "--video", "game.gif"]) == 0
    assert "speaker_0 -" in capsys.readouterr().out
    assert main(["compare", "seed-0", "seed-1", "--json"]) == 0
    (group,) = json.loads(capsys.readouterr().out)
    assert (group["env"], group["runs"]) == (env, 2)


def test_a_users_module_is_never_imported_because_a_file_says_so(tmp_path, monkeypatch, capsys):
    (tmp_path / "my_game.py").write_text("from tests.teams.toys import Relay as parallel_env")
    monkeypatch.syspath_prepend(tmp_path)
    train("mappo", "my_game", tmp_path / "run", steps=8, num_envs=1, rollout_steps=8)
    del sys.modules["my_game"]
    assert main(["eval", str(tmp_path / "run")]) == 2
    assert "--env my_game" in capsys.readouterr().err
    assert "my_game" not in sys.modules


def test_an_agent_that_left_early_still_reports_its_success_and_its_info(tmp_path):
    class Reporting(Relay):
        def step(self, actions):
            *rest, infos = super().step(actions)
            for agent in actions:
                infos[agent] |= {"is_success": agent != "early", "v1.2": {"cost": self.steps}}
            return *rest, infos

    run("mappo", tmp_path, Reporting, log_info=["early.v1.2.cost", "steady.v1.2.cost"])
    row = table(tmp_path / "metrics.csv")[0]
    assert row["is_success"] == "0"
    assert (row["info/early.v1.2.cost"], row["info/steady.v1.2.cost"]) == ("2", "5")


def test_a_game_may_keep_data_under_the_name_state(tmp_path):
    class Wrapped(Relay):
        def __init__(self, **options):
            super().__init__(**options)
            self.unwrapped = types.SimpleNamespace(state={})

        def state(self):
            return self.unwrapped.state()

    assert "state" not in run("mappo", tmp_path, Wrapped).observation_space.spaces


def test_qmix_goes_on_while_its_memory_holds_no_whole_episode(tmp_path, caplog):
    agent = run("qmix", tmp_path, num_envs=1, memory_size=7, warmup_steps=0, updates_per_step=1)
    assert 0 < agent.alg.updates < 50
    assert caplog.text.count("holds no whole episode") == 1


def test_qmix_refuses_a_memory_that_cannot_hold_an_episode(tmp_path):
    with pytest.raises(InputError, match=r"3 rows are full before one has ended.*memory_size"):
        run("qmix", tmp_path, num_envs=1, memory_size=3)


def test_a_run_that_ends_in_its_warm_up_says_so(tmp_path, capsys):
    parl_algos.train("maddpg", Relay, steps=16, warmup_steps=100, run_dir=tmp_path)
    assert "learned: updates begin after warmup_steps=100" in capsys.readouterr().err


def test_an_export_refuses_inputs_of_one_name(tmp_path):
    class Clash(Relay):
        possible_agents = ("steady", "early", "late", "a", "a.b")

        def observation_space(self, agent):
            own = super().observation_space(agent)
            return spaces.Dict(b=own) if agent == "a" else own

    agent = run("mappo", tmp_path / "run", Clash, normalize_obs=False)
    with pytest.raises(InputError, match=r"two parts of a space are named obs\.a\.b"):
        export(agent, tmp_path / "policy.onnx")
    with pytest.raises(InputError, match=r"two parts of a space are named obs\.a\.b"):
        run("mappo", tmp_path / "normalised", Clash)


def test_a_policy_names_what_does_not_fit(agent):
    with pytest.raises(InputError, match=r"for the agents \['early', 'late', 'steady'\], and"):
        parl_algos.evaluate(agent, Stranger)
    with pytest.raises(InputError, match="batches of one size"):
        agent.predict({"steady": np.ones(2), "early": np.ones((3, 2))})


class Stranger(Relay):
    possible_agents = ("steady", "early")


class OneReward(Relay):
    def step(self, actions):
        obs, _, *rest = super().step(actions)
        return obs, {"steady": 1.0}, *rest


class NoFinalObservation(Relay):
    def step(self, actions):
        obs, *rest = super().step(actions)
        return {agent: obs[agent] for agent in self.agents}, *rest


class SpacesByAgent(Relay):
    observation_space = dict.fromkeys(Relay.possible_agents)


class UndeclaredState(Relay):
    def state(self):
        return {"steps": self.steps}


class Turns(Relay):
    unwrapped = property(lambda self: self)

    def agent_iter(self):
        yield from self.agents


@pytest.mark.parametrize(
    ("algo", "env", "settings", "message"),
    [
        ("mappo", Turns, {}, "breaks PettingZoo's protocol: after reset, its rewards must be"),
        ("ppo", Relay, {}, "several agents.*Use mappo, maddpg or qmix"),
        ("dqn", Relay, {}, "several agents.*Use mappo, maddpg or qmix"),
        ("maddpg", "CartPole-v1", {}, "needs a PettingZoo environment.*use ppo"),
        ("qmix", functools.partial(Relay, continuous=True), {}, "'late' has Box.*maddpg"),
        ("mappo", Stranger, {}, "'late', which was not declared; add it to possible_agents"),
        ("mappo", OneReward, {}, "rewards must hold one number for each agent.*'early'"),
        ("mappo", NoFinalObservation, {}, "'late' left without terminating.*step gave none"),
        ("mappo", SpacesByAgent, {}, "observation_space must be a method"),
        ("mappo", UndeclaredState, {}, "declare its space as env.state_space"),
        ("qmix", Relay, {"n_step": 3}, "n_step=3 would do nothing.*It is for dqn, .*, maddpg"),
        ("maddpg", Relay, {"recurrent": True}, "recurrent=True would do .*It is for ppo, .*mappo"),
        ("mappo", Relay, {"n_step": 3}, "no setting 'n_step'. It is for dqn, "),
    ],
)
def test_bad_input(tmp_path, algo, env, settings, message):
    with pytest.raises(InputError, match=message):
        train(algo, env, tmp_path / "run", **settings)
    assert not settings or not (tmp_path / "run").exists()


def time_limited(env):
    return gymnasium.wrappers.TimeLimit(env, 5)


@pytest.mark.parametrize(
    "wrapper", [gymnasium.wrappers.FlattenObservation, gymnasium.wrappers.ClipAction, time_limited]
)
def test_a_wrapper_for_one_agent_is_refused(tmp_path, wrapper):
    with pytest.raises(InputTypeError, match=rf"{wrapper.__name__} failed .* take a PettingZoo"):
        train("mappo", Relay, tmp_path, wrappers=[wrapper])
