"""BC, IQL, runs without an environment, and what keeps the other algorithms near their data."""

import json
import math

import numpy as np
import paddle
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import parl_algos
from parl_algos._base.nest import leaves, stack_rows
from parl_algos.algorithms import BC, DQN, IQL
from parl_algos.cli import main
from parl_algos.core import kernel_status
from parl_algos.data import Experience, read_table, save_dataset
from parl_algos.errors import InputError
from parl_algos.models import ActorValueQCritic
from parl_algos.ops import expectile_loss
from parl_algos.run import export
from parl_algos.run.experiments.plot import draw
from tests.logs.toys import SMALL, Dial, dial_log
from tests.tasks import same_weights, train

DEMANDS = np.float32([[110], [150], [190]])


def batch_of(action, **extras):
    zeros = paddle.zeros([len(action)])
    obs = paddle.zeros([len(action), 1])
    extras = {name: paddle.to_tensor(column) for name, column in extras.items()}
    return Experience(obs, paddle.to_tensor(action), zeros, zeros, obs, zeros > 0, extras)


class Constant(paddle.nn.Layer):
    """Gives the same logits, or Q values, for every observation."""

    def __init__(self, outputs):
        super().__init__()
        start = paddle.nn.initializer.Assign(np.float32([outputs]))
        self.outputs = self.create_parameter([1, len(outputs)], default_initializer=start)

    def policy(self, obs):
        return self.outputs + 0 * obs

    forward = policy


def test_the_expectile_loss_of_differences_2_and_minus_1_is_1_55():
    assert expectile_loss([2, -1], 0.7).item() == pytest.approx(1.55)


def test_bc_maximises_the_log_probability_among_the_legal_actions():
    algorithm = BC(Constant(np.log([1, 3, 4])), spaces.Discrete(3))
    assert algorithm.loss(batch_of([1])).item() == pytest.approx(-math.log(3 / 8))
    masked = batch_of([1], action_mask=[[True, True, False]])
    assert algorithm.loss(masked).item() == pytest.approx(-math.log(3 / 4))


def test_iqls_three_losses_by_hand():
    model = ActorValueQCritic(spaces.Box(0, 1, (1,)), spaces.Discrete(2), ())
    weights = {name: np.zeros_like(array) for name, array in model.get_weights().items()}
    weights["value_head.layers.0.bias"][:] = 1
    weights["q_critics.critics.0.layers.0.weight"][1:, 0] = 3, 5
    weights["q_critics.critics.1.layers.0.weight"][1:, 0] = 4, 0
    model.set_weights(weights)
    algorithm = IQL(model, spaces.Discrete(2), gamma=0.5)
    batch = batch_of([0, 1])._replace(reward=paddle.ones([2]), discount=paddle.to_tensor([1.0, 0]))

    value = algorithm.value_loss(batch)  # The smaller Q are 3 and 0, and V is 1.
    assert value.reports["advantage"].tolist() == [2, -1]
    assert value.value.item() == pytest.approx(1.55)
    actor = algorithm.actor_loss(batch, value.reports["advantage"], math.log(100))
    assert actor.item() == pytest.approx((100 + math.exp(-3)) / 2 * math.log(2), rel=1e-5)
    squares = (1.5**2 + 4**2) / 2 + (2.5**2 + 1**2) / 2  # The targets are 1.5 and 1.
    assert algorithm.critic_loss(batch, None).value.item() == pytest.approx(squares)


def test_dqns_penalty_is_the_soft_maximum_less_the_logged_actions_value():
    def loss(**options):
        batch = batch_of([0], action_mask=[[True, True, False]])
        return DQN(Constant([0, 1, 9]), **options).loss(batch, None).value.item()

    assert loss(cql_weight=2) - loss() == pytest.approx(2 * math.log(1 + math.e))


@pytest.mark.parametrize("discrete", [False, True])
def test_a_log_without_rewards_is_cloned_with_no_environment(tmp_path, descents, discrete):
    rows = dial_log(discrete, reward=None)
    agent = parl_algos.train(
        "bc", dataset=rows, steps=600, lr=0.02, run_dir=tmp_path, progress=False, **SMALL
    )
    right = [1, 2, 3] if discrete else DEMANDS
    assert_allclose(agent.predict(DEMANDS), right, atol=0 if discrete else 3)
    assert_array_equal(parl_algos.load(tmp_path).predict(DEMANDS), agent.predict(DEMANDS))
    header, *lines = (tmp_path / "logged.csv").read_text().splitlines()
    assert header == "step,seconds,held_out_error"
    assert [line.split(",")[0] for line in lines] == ["500", "600"]
    assert float(lines[-1].split(",")[2]) < 0.05
    assert parl_algos.evaluate(agent, lambda: Dial(discrete))["mean_return"] > -5 * 16
    assert descents.eager < 5 or not kernel_status().startswith("native")


@pytest.mark.parametrize("discrete", [False, True])
def test_iql_finds_the_good_actions_in_logs_of_random_play(tmp_path, descents, discrete):
    rows = dial_log(discrete, slips=1.0)
    settings = {"steps": 1000, "gamma": 0.5, "actor_lr": 0.01, "critic_lr": 0.01, **SMALL}
    agent = train("iql", None, tmp_path, dataset=rows, **settings)
    right = [1, 2, 3] if discrete else DEMANDS
    assert_allclose(agent.predict(DEMANDS), right, atol=0 if discrete else 10)
    assert descents.eager < 15 or not kernel_status().startswith("native")


def test_whole_episodes_are_held_out_and_last_rows_serve_only_for_cloning(tmp_path):
    table = {"row": np.arange(100), "u": np.arange(100) % 2, "r": np.ones(100)}
    rows = read_table({**table, "e": np.arange(100) // 5}, "row", "u", "r", "e")

    def learned(algo, rows):
        memory = train(
            algo, None, tmp_path / f"{algo}{rows.last.sum()}", dataset=rows, steps=1
        ).memory
        return memory.sample_batch_by_index(range(len(memory)))[0][:, 0].astype(int)

    cloned = learned("bc", rows)
    assert sorted(np.bincount(cloned // 5, minlength=20)) == [0] * 2 + [5] * 18
    assert learned("iql", rows).tolist() == [row for row in cloned if row % 5 != 4]
    assert learned("bc", read_table(table, "row", "u")).tolist() == list(range(90))


def test_the_held_out_error_is_of_rows_that_were_not_learned(tmp_path, capsys):
    table = {"x": np.zeros(100), "u": np.arange(100) >= 90}
    parl_algos.train("bc", dataset=read_table(table, "x", "u"), steps=50, run_dir=tmp_path, **SMALL)
    assert "held-out error 100.0%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("actions", "space"),
    [
        ([0.5, 2, 7.25], spaces.Box(0.5, 7.25, (1,))),
        ([-1.0, 1, 0], spaces.Discrete(3, start=-1)),
        (range(10), spaces.Discrete(10)),
        ([[0, 5], [1, 7]], spaces.MultiDiscrete([2, 3], start=[0, 5])),
        ([[0.5, 2], [1.5, 2]], spaces.Box(np.float32([0.5, 2]), np.float32([1.5, 2]))),
    ],
)
def test_the_action_space_comes_from_the_data(tmp_path, actions, space):
    rows = read_table({"x": np.arange(len(actions)), "u": actions}, "x", "u")
    assert train("bc", None, tmp_path, dataset=rows, steps=1).action_space == space


def test_doubtful_actions_ask_for_a_space_which_always_decides(tmp_path):
    def trained(actions, **settings):
        rows = read_table({"x": np.arange(len(actions)), "u": actions}, "x", "u")
        run_dir = tmp_path / str(len(list(tmp_path.iterdir())))
        return train("bc", None, run_dir, dataset=rows, steps=1, **settings)

    with pytest.raises(InputError, match=r"11 different .*'Box\(0, 10\)' or .*Discrete\(11, "):
        trained(range(11))
    with pytest.raises(InputError, match=r"some columns .* are fractions"):
        trained([[0.5, 0], [1.5, 1]])
    assert not list(tmp_path.iterdir())
    for given, space in [
        ("Box(0, 10)", spaces.Box(0, 10, (1,))),
        ("Discrete(20, start=-2)", spaces.Discrete(20, start=-2)),
        (spaces.Box(-5, 50, (1,)), spaces.Box(-5, 50, (1,))),
    ]:
        agent = trained([0, 1, 2], action_space=given)
        assert agent.action_space == parl_algos.load(agent.run_dir).action_space == space
    with pytest.raises(InputError, match="lie outside Discrete"):
        trained([0, 1, 2], action_space="Discrete(2)")
    with pytest.raises(InputError, match="action_space must be a space such as"):
        trained([0, 1], action_space="print(1)")


EVERY_KIND = spaces.Dict(
    move=spaces.Box(-np.inf, np.inf, (2,)),
    parts=spaces.Tuple([spaces.Discrete(3, start=4), spaces.MultiDiscrete([2, 5])]),
    switches=spaces.MultiBinary(2),
)


class Doubling(paddle.nn.Layer):
    size = 2

    def __init__(self, space):
        super().__init__()
        self.scale = self.create_parameter(
            [1], default_initializer=paddle.nn.initializer.Constant(2)
        )

    def forward(self, obs):
        return paddle.concat([obs["side"] * self.scale, obs["noise"]], axis=1)


@pytest.mark.parametrize("algo", ["bc", "iql"])
def test_every_kind_of_action_is_learned_from_a_dict_through_the_users_encoder(tmp_path, algo):
    def right(side):
        parts = 4 + 2 * side, np.array([side, 4 * side])
        switches = np.array([side, 1 - side])
        return {"move": np.float32([3 * side, -1]), "parts": parts, "switches": switches}

    sides = np.arange(40) % 2
    obs = {"side": np.float32(sides[:, None]), "noise": np.zeros((40, 1), np.float32)}
    zeros = np.zeros(40, np.float32)
    rows = Experience(obs, stack_rows(map(right, sides)), zeros + 1, zeros, obs, zeros == 0)
    rate = {"lr" if algo == "bc" else "actor_lr": 0.05}
    settings = {"action_space": EVERY_KIND, "encoder": Doubling, "steps": 100, **rate, **SMALL}
    agent = train(algo, None, tmp_path, dataset=rows, **settings)
    for side in (0, 1):
        seen = {"side": np.float32([side]), "noise": np.float32([0])}
        for ours, theirs in zip(leaves(agent.predict(seen)), leaves(right(side)), strict=True):
            assert_allclose(ours, theirs, atol=0.3)
        assert EVERY_KIND.contains(agent.sample(seen))
    assert all(array != 2 for name, array in agent.get_weights().items() if "scale" in name)


def test_masks_keep_a_forced_action_from_counting_as_a_preference(tmp_path):
    # Action 0 is taken whenever it is legal, which is in one row of four.
    legal = np.arange(40) % 4 == 0
    table = {"x": np.zeros(40), "u": ~legal, "first": legal, "second": np.ones(40)}
    rows = read_table(table, "x", "u", action_mask="first,second")
    agent = train("bc", None, tmp_path / "a", dataset=rows, steps=50, **SMALL)
    assert [agent.predict([0.0], action_mask=mask) for mask in ([1, 1], [0, 1])] == [0, 1]
    wrong = read_table(table, "x", "first", action_mask="first,second")
    with pytest.raises(InputError, match="actions are illegal under their own row's action_mask"):
        train("bc", None, tmp_path / "b", dataset=wrong, steps=1)


@pytest.mark.parametrize("algo", ["bc", "iql"])
def test_a_run_without_an_environment_resumes_exactly(tmp_path, algo):
    rows = dial_log(rows=100, slips=0.5)
    settings = {"dataset": rows, "lr_decay": False, **SMALL}
    whole = train(algo, None, tmp_path / "whole", steps=20, **settings)
    train(algo, None, tmp_path / "parts", steps=10, **settings)
    for env, given, message in [
        (None, {}, "Pass the same rows again"),
        (None, {"dataset": dial_log(rows=100)}, "cannot change dataset"),
        (Dial, {"dataset": rows}, "cannot change env"),
    ]:
        with pytest.raises(InputError, match=message):
            train(algo, env, tmp_path / "parts", steps=20, resume=True, **given)
    resumed = train(algo, None, tmp_path / "parts", steps=20, resume=True, dataset=rows)
    assert same_weights(resumed.get_weights(), whole.get_weights())


def test_the_commands_train_resume_estimate_and_export(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_dataset("log.npz", dial_log(rows=100, slips=0.5))
    flags = "--run-dir r --batch-size 8"
    assert main(f"train iql --dataset log.npz --steps 4 {flags}".split()) == 0
    assert main(f"train iql --resume --steps 8 {flags}".split()) == 0
    assert "parl-algos estimate r DATASET" in capsys.readouterr().err
    assert main(["estimate", "r", "log.npz", "--gamma", "0.5", "--steps", "5", "--json"]) == 0
    assert json.loads(capsys.readouterr().out).keys() == {"value", "logged_value", "unsupported"}
    assert main(["export", "r", "p.safetensors"]) == 0
    agent = parl_algos.load("r")
    assert_array_equal(parl_algos.load("p.safetensors").predict(DEMANDS), agent.predict(DEMANDS))
    assert "log.npz" not in json.dumps(parl_algos.load("p.safetensors").run_config)
    assert [axes.get_ylabel() for axes in draw("r", None, "step", None).axes] == ["held_out_error"]
    assert main(["eval", "r"]) == 2
    assert "the run had no environment" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "discrete"), [("bc", True), ("iql", False)])
def test_onnx_gives_the_same_actions(tmp_path, algo, discrete):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("paddle2onnx")
    agent = train(algo, None, tmp_path / "run", dataset=dial_log(discrete), steps=200, **SMALL)
    (path,) = export(agent, tmp_path / "policy.onnx")
    (actions,) = onnxruntime.InferenceSession(path).run(None, {"obs": DEMANDS})
    assert_allclose(actions, agent.predict(DEMANDS), rtol=1e-5)


@pytest.mark.parametrize(
    ("algo", "env", "settings", "message"),
    [
        ("bc", Dial, {"dataset": None}, "bc learns from recorded data alone"),
        ("ppo", None, {}, "name an environment.*dataset='FILE'"),
        ("iql", None, {"dataset": dial_log(reward=None)}, "IQL needs rewards"),
        ("td3", None, {"dataset": dial_log(reward=None)}, "TD3 needs rewards"),
        ("bc", None, {"dataset": dial_log(), "eval_every": 5}, "eval_every needs an environment"),
        ("bc", Dial, {"dataset": dial_log(), "action_space": "Box(0,9)"}, "environment takes Box"),
        ("td3", Dial, {"held_out": 0.2}, "Add dataset="),
        ("ppo", Dial, {"demo_updates": 5}, "Add demos="),
        ("bc", None, {"dataset": [1, 2]}, "dataset must be a path, or what read_table returns"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(
    tmp_path, algo, env, settings, message
):
    with pytest.raises(parl_algos.errors.UserError, match=message):
        train(algo, env, tmp_path / "run", steps=1, **settings)
    assert not (tmp_path / "run").exists()


def test_a_clone_starts_ppo(tmp_path):
    clone = train("bc", Dial, tmp_path / "bc", dataset=dial_log(), steps=300, lr=0.02, **SMALL)
    agent = train("ppo", Dial, tmp_path / "ppo", init_from=clone, steps=8, rollout_steps=1, lr=1e-9)
    assert_allclose(agent.predict(DEMANDS), clone.predict(DEMANDS), atol=1)
    of_range = train("bc", None, tmp_path / "alone", dataset=dial_log(), steps=1)
    with pytest.raises(InputError, match="its actions would be stretched"):
        train("ppo", Dial, tmp_path / "refused", init_from=of_range)


@pytest.mark.slow
def test_rows_from_python_reach_the_processes_of_seeds_and_collectors(tmp_path):
    agents = train("bc", None, tmp_path / "a", dataset=dial_log(), steps=5, seeds=[0, 1], jobs=1)
    assert [agent.run_config["seed"] for agent in agents] == [0, 1]
    returns = []
    train(
        "td3",
        Dial,
        tmp_path / "b",
        demos=dial_log(reward=None),
        demo_updates=500,
        collectors=1,
        steps=100,
        callbacks=lambda run: returns.extend(each.episode_return for each in run.episodes),
    )
    assert np.mean(returns) > -50


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ddpg", "td3", "td7", "sac", "oac", "dqn"])
def test_by_default_every_algorithm_stays_near_the_data(tmp_path, algo):
    # A controller without noise shows a critic nothing about any other action.
    discrete = algo == "dqn"
    rows = dial_log(discrete)
    rows = rows._replace(reward=np.full(1000, -1.0))
    rates = {"lr": 0.01} if discrete else {"actor_lr": 0.01, "critic_lr": 0.01}
    settings = {"dataset": rows, "steps": 400, "gamma": 0.5, **rates, **SMALL}
    right, tolerance = ([1, 2, 3], 0) if discrete else (DEMANDS, 20)

    def error(name, **more):
        agent = train(algo, None, tmp_path / name, **settings, **more)
        return abs(agent.predict(DEMANDS) - right).max()

    assert error("safe") <= tolerance
    if algo in ("ddpg", "dqn"):
        assert error("free", **{"cql_weight" if discrete else "bc_alpha": None}) > tolerance


@pytest.mark.parametrize(("algo", "name"), [("sac", "bc_alpha"), ("dqn", "cql_weight")])
def test_a_stored_run_without_such_a_term_goes_on_without(tmp_path, algo, name):
    settings = {"dataset": dial_log(algo == "dqn"), "env_kwargs": {"discrete": algo == "dqn"}}
    train(algo, Dial, tmp_path, steps=1, **{name: None}, **settings, **SMALL)
    config = json.loads((tmp_path / "config.json").read_text())
    del config[name]
    (tmp_path / "config.json").write_text(json.dumps(config))
    agent = train(algo, Dial, tmp_path, steps=2, resume=True, **settings)
    assert getattr(agent.alg, name) is None
