"""A run never trains on something other than what the user meant."""

import collections
import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import paddle
import pytest
from gymnasium import spaces

import parl_algos
from parl_algos.algorithms import A2C, DDPG, SAC, TD3
from parl_algos.cli import main
from parl_algos.errors import InputError, InputTypeError
from parl_algos.models import ActorCritic, ActorQCritic
from parl_algos.run import plot
from tests.tasks import Counter, same_weights, train

SMALL = {"hidden_sizes": 8, "warmup_steps": 10, "batch_size": 4, "memory_size": 100}
PUSH = spaces.Box(-1, 1, (1,))


class E(Counter):
    pass


class F(Counter):
    pass


def test_one_object_cannot_both_train_and_be_evaluated(tmp_path):
    env = gymnasium.make("Pendulum-v1")
    settings = {**SMALL, "steps": 40, "eval_episodes": 1}
    with pytest.raises(InputError, match=r"same object twice.*eval_every=0"):
        train("td3", lambda: gymnasium.Wrapper(env), tmp_path / "a", eval_every=20, **settings)
    assert not list(tmp_path.iterdir())
    once_at_the_end = train("td3", lambda: env, tmp_path / "b", eval_every=40, **settings)
    own_copies = train("td3", "Pendulum-v1", tmp_path / "c", eval_every=20, **settings)
    assert same_weights(once_at_the_end.get_weights(), own_copies.get_weights())


class Licensed(Counter):
    seat = threading.Lock()

    def __init__(self):
        if not self.seat.acquire(blocking=False):
            raise RuntimeError("the licence is in use")
        self.seated = True
        super().__init__()

    def close(self):
        if self.seated:
            self.seated = False
            self.seat.release()


def test_a_simulator_that_opens_only_once(tmp_path, caplog):
    with pytest.raises(InputError, match=r"licence is in use.*num_envs=1"):
        train("a2c", Licensed, tmp_path)
    with pytest.raises(InputError, match=r"licence is in use.*eval_every=0"):
        train("a2c", Licensed, tmp_path, num_envs=1, eval_every=10)
    assert not list(tmp_path.iterdir())
    agent = train("a2c", Licensed, tmp_path, num_envs=1, steps=10)
    assert parl_algos.evaluate(agent, Licensed, 3, num_envs=1)["returns"] == [3, 3, 3]
    assert not caplog.text
    assert parl_algos.evaluate(agent, Licensed, 3)["returns"] == [3, 3, 3]
    assert "one copy is evaluated" in caplog.text


@pytest.mark.slow
def test_reinforce_warns_of_an_endless_episode_and_then_stops(tmp_path, caplog):
    agent = train(
        "reinforce", lambda: Counter([-1]), tmp_path, num_envs=1, steps=2100, normalize_reward=False
    )
    assert caplog.text.count("has not ended after 2000 steps") == 1
    rows = np.zeros((1, 2), np.float32)
    step = parl_algos.data.Experience(rows, np.zeros(1, int), [0.0], [1.0], rows, np.zeros(1, bool))
    for _ in range(100_000 - 2100):
        agent.observe(step)
    with pytest.raises(InputError, match=r"limit of 100,000 steps.*time limit"):
        agent.observe(step)


@pytest.mark.parametrize(("first", "second"), [(E, F), (lambda: E(), lambda: F())])
def test_code_is_recorded_by_name_and_another_is_not_resumed(tmp_path, caplog, first, second):
    agent = train("a2c", first, tmp_path / "e", steps=40)
    recorded = json.loads((tmp_path / "e" / "config.json").read_text())["env"]
    assert recorded == f"<code {__name__}:E>"
    train("a2c", first, tmp_path / "e", steps=80, resume=True)
    parl_algos.evaluate(agent, f"{__name__}:E")
    assert "trained on" not in caplog.text
    parl_algos.evaluate(agent, second)
    train("a2c", second, tmp_path / "f", steps=40, init_from=tmp_path / "e")
    assert caplog.text.count(f"trained on {recorded}, and this is <code {__name__}:F>") == 2
    with pytest.raises(InputError, match=f"env was {recorded}, and this is <code {__name__}:F>"):
        train("a2c", second, tmp_path / "e", steps=120, resume=True)
    picture = plot([tmp_path / "e", tmp_path / "f"], tmp_path / "c.svg").read_text()
    assert picture.count('id="axes_') == 2
    assert main(["eval", str(tmp_path / "e")]) == 2  # The name is never imported.


def test_spaces_that_cannot_work_are_refused(tmp_path):
    def env(space):
        return lambda: Counter(action_space=space)

    agent = train("a2c", env(PUSH), tmp_path, steps=64)
    assert parl_algos.evaluate(agent, env(spaces.Box(-2, 2, (1,))))["mean_return"] == 3
    with pytest.raises(InputError, match=r"acts in Box\(-1.0, 1.0.*takes only Box\(0.0, 2.0"):
        parl_algos.evaluate(agent, env(spaces.Box(0, 2, (1,))))
    for space in (spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([1])):
        with pytest.raises(InputError, match="other spaces"):
            parl_algos.evaluate(agent, env(space))
        with pytest.raises(InputError, match="other spaces"):
            train("a2c", env(space), tmp_path, steps=256, resume=True, same_task=True)


given = []


def remembering(**env_kwargs):
    given.append(repr(env_kwargs))
    return Counter()


def test_the_environment_gets_the_same_arguments_every_time(tmp_path):
    given.clear()
    env = f"{__name__}:remembering"
    env_kwargs = {"goal": (2, 3), "prices": {0: 1.5}, "size": np.int64(4), "walls": [(0, "=")]}
    train("a2c", env, tmp_path / "a", steps=40, env_kwargs=env_kwargs)
    train("a2c", env, tmp_path / "a", steps=80, resume=True)
    train("a2c", env, tmp_path / "b", config=tmp_path / "a" / "config.json")
    assert main(["eval", str(tmp_path / "a"), "--env", env]) == 0
    assert set(given) == {"{'goal': (2, 3), 'prices': {0: 1.5}, 'size': 4, 'walls': [(0, '=')]}"}


def test_an_argument_that_no_file_gives_back_is_asked_for(tmp_path):
    env_kwargs = {"goal": collections.namedtuple("Goal", "x y")(2, 3)}
    train("a2c", remembering, tmp_path, steps=40, env_kwargs=env_kwargs)
    with pytest.raises(InputError, match=r"'goal'.*pass env_kwargs again"):
        train("a2c", remembering, tmp_path, steps=80, resume=True)
    train("a2c", remembering, tmp_path, steps=80, resume=True, env_kwargs=env_kwargs)
    assert given[-1] == "{'goal': Goal(x=2, y=3)}"


@contextlib.contextmanager
def float64_by_default():
    paddle.set_default_dtype("float64")
    try:
        yield
        assert paddle.get_default_dtype() == "float64"
    finally:
        paddle.set_default_dtype("float32")


@pytest.mark.parametrize(
    "mode", [paddle.no_grad, float64_by_default, lambda: paddle.amp.auto_cast(dtype="bfloat16")]
)
@pytest.mark.parametrize(("algo", "settings"), [("a2c", {}), ("td3", SMALL)])
def test_paddles_global_modes_do_not_reach_a_run(tmp_path, mode, algo, settings):
    wanted = train(algo, "Pendulum-v1", tmp_path / "plain", steps=20, **settings).get_weights()
    with mode():
        agent = train(algo, "Pendulum-v1", tmp_path / "mode", steps=20, **settings)
        loaded = parl_algos.load(tmp_path / "mode")
    assert same_weights(agent.get_weights(), wanted)
    assert same_weights(loaded.get_weights(), wanted)


def test_modes_in_which_nothing_can_be_learned_are_refused(tmp_path):
    paddle.enable_static()
    try:
        with pytest.raises(InputError, match="disable_static"):
            train("a2c", "CartPole-v1", tmp_path)
    finally:
        paddle.disable_static()
    algorithm = A2C(ActorCritic(Counter.observation_space, spaces.Discrete(2)), 0.5)
    ones = paddle.ones([3])
    with paddle.no_grad(), pytest.raises(InputError, match="no_grad"):
        algorithm.learn(paddle.ones([3, 2]), ones.astype("int64"), ones, ones, 1e-3, 0.0)


@pytest.mark.parametrize(
    ("algo", "name", "settings"),
    [
        ("a2c", "optimizer", {}),
        ("ppo", "optimizer", {"rollout_steps": 2}),
        ("reinforce", "optimizer", {}),
        ("ddpg", "actor_optimizer", SMALL),
        ("td3", "critic_optimizer", SMALL),
        ("sac", "actor_optimizer", SMALL),
    ],
)
def test_paddles_optimiser_in_a_ready_algorithm_is_refused(tmp_path, algo, name, settings):
    def swap(run):
        parameters = run.agent.alg.model.parameters()
        setattr(run.agent.alg, name, paddle.optimizer.SGD(0.1, parameters))

    with pytest.raises(InputTypeError, match=f"{name} must be a parl_algos.core.Adam, got Paddle"):
        train(algo, lambda: Counter(action_space=PUSH), tmp_path, callbacks=[swap], **settings)


@pytest.mark.parametrize("base", [DDPG, TD3, SAC])
@pytest.mark.parametrize("name", ["_actor_learn", "_critic_learn"])
def test_an_override_of_parls_steps_is_refused(base, name):
    algorithm = type("Mine", (base,), {name: print})(ActorQCritic(PUSH, PUSH))
    with pytest.raises(InputTypeError, match=f"Mine defines {name}"):
        algorithm.learn(*[paddle.zeros([2, 1])] * 5)


class WithNorms(ActorCritic):
    def __init__(self):
        super().__init__(spaces.Box(-9, 9, (4,)), spaces.Discrete(2), seed=0)
        self.frozen, self.live = paddle.nn.BatchNorm1D(4), paddle.nn.BatchNorm1D(4)
        self.frozen.weight.stop_gradient = self.frozen.bias.stop_gradient = True
        self.frozen.eval()

    def policy_and_value(self, obs):
        return super().policy_and_value(self.live(self.frozen(obs)))

    def policy(self, obs):
        return self.policy_and_value(obs)[0]


@pytest.mark.parametrize("whole_model_in_eval", [False, True])
def test_a_frozen_batch_norm_keeps_its_statistics(tmp_path, whole_model_in_eval):
    model = WithNorms()
    if whole_model_in_eval:
        model.eval()
    weights = train("a2c", "CartPole-v1", tmp_path, steps=200, model=model).get_weights()
    assert weights["frozen._mean"].tolist() == [0] * 4
    assert weights["frozen._variance"].tolist() == [1] * 4
    assert weights["live._mean"].all()


def test_predict_from_many_threads_is_right_and_changes_nothing(tmp_path):
    agent = train("a2c", "CartPole-v1", tmp_path, steps=200, model=WithNorms)
    batches = np.random.default_rng(0).normal(3, 3, (600, 16, 4))
    weights, wanted = agent.get_weights(), [agent.predict(batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(agent.predict, batches)), wanted)
    assert same_weights(agent.get_weights(), weights)
    assert agent.alg.model.live.training


@pytest.mark.parametrize(
    ("algo", "name", "advice"),
    [
        ("a2c", "ent_coef", "'entropy_coeff', with the opposite sign"),
        ("ppo", "entropy_coef", "'entropy_coeff', with the opposite sign"),
        ("sac", "ent_coef", "'alpha'"),
        ("ppo", "n_steps", "'rollout_steps'"),
        ("td3", "n_steps", "'n_step'"),
        ("td3", "learning_rate", "'actor_lr', and the critic has"),
        ("td3", "buffer_size", "'memory_size'"),
    ],
)
def test_another_librarys_name_gets_ours(tmp_path, capsys, algo, name, advice):
    with pytest.raises(InputError, match=f"Here it is {advice}"):
        train(algo, "Pendulum-v1", tmp_path, **{name: 1})
    assert main(["train", algo, "Pendulum-v1", f"--{name}=1"]) == 2
    assert f"Here it is '--{advice[1:].partition(chr(39))[0].replace('_', '-')}'" in (
        capsys.readouterr().err
    )


def test_an_environment_that_exits_does_not_pass_for_a_finished_run(tmp_path):
    class Quitting(Counter):
        def step(self, action):
            raise SystemExit(0)

    with pytest.raises(InputError, match="called exit after copy 0"):
        train("a2c", Quitting, tmp_path)
    with pytest.raises(InputError, match="epsilon_steps must be finite"):
        train("dqn", Quitting, tmp_path / "other", epsilon_steps=10**400)
