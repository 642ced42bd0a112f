"""A hook's error loses no work, its changes last, and one that no run would call is refused."""

import json
import os
import signal
from dataclasses import dataclass

import gymnasium
import numpy as np
import paddle
import pytest

import parl_algos
from parl_algos.algorithms import Update
from parl_algos.core import SGD, Algorithm
from parl_algos.errors import InputError, NonFiniteError, UserError
from parl_algos.run import Callback
from tests.algorithms_in_small import ALGORITHMS, small_run
from tests.own_algorithms import TwoOptimisers, Weighted
from tests.tasks import Counter, Crash, assert_same_state, crash_at, same_weights, train

SHORT = {"steps": 24, "num_envs": 2, "rollout_steps": 3, "hidden_sizes": 4, "eval_episodes": 1}
PPO = {**SHORT, "batch_size": 6, "epochs": 1}
HOOKS = ["on_start", "on_update", "on_evaluation", "on_end"]


def saved_step(run_dir):
    return max(int(path.stem[5:]) for path in (run_dir / "checkpoints").glob("step-*"))


def hook(name, action, step=None):
    """Return a callback whose hook of that name does ``action``, at one step or at all."""

    def method(self, run):
        if step in (None, run.step):
            action(run)

    return type("Hook", (Callback,), {name: method})()


def raising(error):
    def action(*_):
        raise error

    return action


def stop_at(step):
    return lambda run: run.step >= step and run.stop()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train("a2c", "CartPole-v1", tmp_path_factory.mktemp("whole"), eval_every=12, **SHORT)


@pytest.mark.parametrize("error", [Crash(), SystemExit(3)])
def test_the_checkpoint_of_a_sigterm_is_written_before_on_end_raises(tmp_path, error):
    def end(run):
        assert saved_step(tmp_path) == 12
        run.agent.alg.vf_loss_coeff = 0.25
        raise error

    terminate = hook("on_update", lambda run: os.kill(os.getpid(), signal.SIGTERM), 12)
    ended = []
    callbacks = [terminate, hook("on_end", end), hook("on_end", ended.append)]
    with pytest.raises(type(error)) as caught:
        train("a2c", "CartPole-v1", tmp_path, callbacks=callbacks, **SHORT)
    assert caught.value is error
    assert len(ended) == 1
    assert parl_algos.load(tmp_path).alg.vf_loss_coeff == 0.25


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("on_update", Crash()),
        ("on_update", KeyboardInterrupt()),
        ("on_update", NonFiniteError("mine")),
        ("on_update", StopIteration()),
        ("on_evaluation", SystemExit(0)),
        ("on_evaluation", BaseException()),
        ("on_evaluation", OSError("no network")),
    ],
)
def test_any_error_of_a_hook_comes_unchanged_after_a_checkpoint(tmp_path, unbroken, name, error):
    heard, ended = [], []
    callbacks = [
        hook(name, raising(error), 12),
        lambda run: heard.append(run.step),
        hook("on_end", ended.append),
    ]
    with pytest.raises(type(error)) as caught:
        train("a2c", "CartPole-v1", tmp_path, eval_every=12, callbacks=callbacks, **SHORT)
    assert caught.value is error
    assert (saved_step(tmp_path), heard, ended) == (12, [6, 12], [])
    resumed = train("a2c", "CartPole-v1", tmp_path, resume=True, eval_every=12)
    assert_same_state(resumed.state_dict(), unbroken.state_dict())
    assert len((tmp_path / "evaluations.csv").read_text().splitlines()) == 1 + 2


def test_an_error_of_the_schedule_loses_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train("a2c", Counter, tmp_path, lr_schedule=lambda done: 1 / (0.5 - done), **SHORT)
    assert saved_step(tmp_path) == 12


class Failing(gymnasium.Wrapper):
    """Raises in one of its methods, from a number of steps of its own on."""

    def __init__(self, method="", after=0, space=None):
        super().__init__(Counter(action_space=space))
        self.method, self.after = method, after

    def fail_in(self, method):
        if method == self.method and self.env.total >= self.after:
            raise Crash

    def step(self, action):
        self.fail_in("step")
        return super().step(action)

    def reset(self, **options):
        self.fail_in("reset")
        return super().reset(**options)

    def close(self):
        self.fail_in("close")


@pytest.mark.parametrize("method", ["step", "reset", "close"])
def test_an_error_of_the_evaluations_environment_loses_nothing(tmp_path, method):
    with pytest.raises(Crash):
        train("a2c", Counter, tmp_path, eval_env=lambda: Failing(method, 1), eval_every=12, **SHORT)
    assert saved_step(tmp_path) == 12


@pytest.mark.parametrize(("method", "step"), [("step", 12), ("reset", 12), ("close", 24)])
def test_an_error_of_the_training_environment_keeps_the_latest_update(tmp_path, method, step):
    def env():
        return Failing(method, 8)

    weights = []
    callbacks = [lambda run: weights.append(run.agent.get_weights())]
    with pytest.raises(Crash):
        train("a2c", env, tmp_path, callbacks=callbacks, **SHORT)
    assert saved_step(tmp_path) == step
    assert same_weights(parl_algos.load(tmp_path).get_weights(), weights[-1])
    if step < 24:
        train("a2c", env, tmp_path, resume=True)
        episodes = (tmp_path / "metrics.csv").read_text().splitlines()[1:]
        assert [int(row.split(",")[0]) for row in episodes] == [5, 6, 11, 12, 17, 18, 23, 24]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "where"),
    [
        ("a2c", {"subprocesses": True, "rollout_steps": 3}),
        ("a2c", {"collectors": 1, "rollout_steps": 3}),
        ("impala", {"collectors": 1, "rollout_steps": 3, "max_policy_lag": 1}),
    ],
)
def test_so_does_that_of_an_environment_in_another_process(tmp_path, algo, where):
    steps = []
    settings = {"env_kwargs": {"method": "step", "after": 8}, "num_envs": 2, "steps": 24, **where}
    with pytest.raises(Crash):
        train(algo, Failing, tmp_path, callbacks=lambda run: steps.append(run.step), **settings)
    assert saved_step(tmp_path) == steps[-1] == 12
    train(algo, Failing, tmp_path, resume=True, steps=18)
    assert saved_step(tmp_path) == 18


def test_no_replayed_sum_spans_the_error_of_an_environment(tmp_path):
    settings = {"steps": 12, "num_envs": 1, "warmup_steps": 12, "hidden_sizes": 4}
    with pytest.raises(Crash):
        train("dqn", lambda: Failing("step", 7), tmp_path, **settings)
    assert saved_step(tmp_path) == 7
    memory = train("dqn", lambda: Failing("step", 7), tmp_path, resume=True).memory
    rows = memory.sample(200, n_step=3, gamma=1.0)
    obs, next_obs = rows.obs, rows.next_obs
    assert len(memory) == 12
    assert np.array_equal(rows.reward, next_obs[:, 1] - obs[:, 1])


def test_an_update_that_fails_halfway_is_not_saved(tmp_path):
    class Halfway(TwoOptimisers):
        def update(self, batch):
            update = super().update(batch)
            if batch.progress >= 0.5:
                raise Crash
            return update

    class Recipe(Weighted):
        def build_algorithm(self, model, rng):
            return Halfway(model, self.lr)

    with pytest.raises(Crash):
        train(Recipe, "CartPole-v1", tmp_path, **{**SHORT, "rollout_steps": 4})
    assert saved_step(tmp_path) == 0


def test_weights_that_a_failing_hook_has_spoilt_are_not_saved(tmp_path):
    def spoil(run):
        run.agent.set_weights({k: v * np.nan for k, v in run.agent.get_weights().items()})
        raise Crash

    callbacks = [hook("on_update", spoil, 18)]
    with pytest.raises(Crash):
        train("a2c", Counter, tmp_path, checkpoint_every=12, callbacks=callbacks, **SHORT)
    assert saved_step(tmp_path) == 12


def steer(run):
    algorithm = run.agent.alg
    algorithm.clip_param = 0.05
    algorithm.max_grad_norm = 0.01
    algorithm.optimizer.set_lr(0.02)
    algorithm.norm_adv = False
    algorithm.phase = "late"
    first, *_, last = algorithm.model.parameters()
    first.stop_gradient = True
    last.set_value(np.full(last.shape, 0.5, np.float32))


@pytest.mark.parametrize("name", HOOKS)
def test_what_any_hook_changed_at_a_saved_step_is_resumed(tmp_path, name):
    settings = {**PPO, "checkpoint_every": 12, "eval_every": 12}
    steered = [hook("on_update", steer, 12)]
    whole = train("ppo", "CartPole-v1", tmp_path / "whole", callbacks=steered, **settings)
    run_dir = tmp_path / "run"
    train("ppo", "CartPole-v1", run_dir, callbacks=[hook(name, steer, 12), stop_at(12)], **settings)
    if name == "on_start":
        callbacks = [hook(name, steer), hook(name, raising(Crash()))]
        with pytest.raises(Crash):
            train("ppo", "CartPole-v1", run_dir, resume=True, callbacks=callbacks)
    resumed = train("ppo", "CartPole-v1", run_dir, resume=True)
    assert_same_state(resumed.state_dict(), whole.state_dict())
    for agent in (resumed, parl_algos.load(run_dir)):
        algorithm = agent.alg
        assert (algorithm.clip_param, algorithm.optimizer.lr) == (0.05, 0.02)
        assert (algorithm.optimizer.max_grad_norm, algorithm.phase) == (0.01, "late")
        assert algorithm.model.parameters()[0].stop_gradient


def test_a_change_in_on_evaluation_is_saved_before_the_next_update(tmp_path):
    seen = []
    look = hook("on_update", lambda run: seen.append(parl_algos.load(tmp_path).alg.clip_param), 18)
    callbacks = [hook("on_evaluation", steer, 12), look]
    train("ppo", Counter, tmp_path, checkpoint_every=12, eval_every=12, callbacks=callbacks, **PPO)
    assert seen == [0.05]


def test_so_is_one_in_the_evaluation_that_a_finished_run_makes_up(tmp_path):
    callbacks = [hook("on_update", raising(Crash()), 24)]
    with pytest.raises(Crash):
        train("ppo", Counter, tmp_path, eval_every=24, callbacks=callbacks, **PPO)
    callbacks = [hook("on_evaluation", steer)]
    train("ppo", Counter, tmp_path, eval_every=24, callbacks=callbacks, resume=True)
    assert parl_algos.load(tmp_path).alg.clip_param == 0.05


def optimizers_of(algorithm):
    found = [value for name, value in vars(algorithm).items() if "optimizer" in name]
    return [each for value in found for each in (value if isinstance(value, list) else [value])]


@pytest.mark.slow
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_a_rate_of_zero_stops_every_algorithm_through_a_resume(tmp_path, algo):
    weights = []

    def freeze(run):
        for optimizer in optimizers_of(run.agent.alg):
            optimizer.lr = 0.0
        weights.append(run.agent.get_weights())

    env, settings = small_run(algo, tmp_path)
    train(algo, env, tmp_path / "run", steps=8, callbacks=[hook("on_end", freeze)], **settings)
    losses = []
    callbacks = [hook("on_end", lambda run: losses.extend(run.losses))]
    agent = train(algo, env, tmp_path / "run", resume=True, steps=24, callbacks=callbacks)
    assert losses
    # Running statistics have no learning rate.
    statistics = {name: each for name, each in agent.get_weights().items() if "moments" in name}
    assert same_weights(agent.get_weights(), weights[0] | statistics)


def test_the_rate_of_paddles_optimiser_and_a_users_own_values_are_resumed(tmp_path):
    class Adaptive(TwoOptimisers):
        def __init__(self, model, lr):
            super().__init__(model, lr)
            self.shares = {"entropy": 1.0}
            self.bounds = (0.0, 1.0)
            self.visits = np.zeros(2)

        def update(self, batch):
            self.visits += 1
            return Update({**super().update(batch).losses, "visits": self.visits[0]})

    @dataclass(frozen=True, kw_only=True)
    class Recipe(Weighted):
        def build_algorithm(self, model, rng):
            return Adaptive(model, self.lr)

    def change(run):
        run.agent.alg.optimizers["model"].set_lr(0.5)
        run.agent.alg.shares["entropy"] = 0.25
        run.agent.alg.bounds = (0.0, 2.0)

    settings = {**SHORT, "rollout_steps": 4, "steps": 8}
    train(Recipe, "CartPole-v1", tmp_path, callbacks=[change], **settings)
    algorithm = train(Recipe, "CartPole-v1", tmp_path, resume=True, steps=16).alg
    assert algorithm.optimizers["model"].get_lr() == 0.5
    assert (algorithm.shares, algorithm.bounds) == ({"entropy": 0.25}, (0.0, 2.0))
    assert algorithm.visits.tolist() == [2, 2]


def test_a_new_exploration_optimiser_and_temperature_are_resumed(tmp_path):
    def change(run):
        algorithm = run.agent.alg
        run.agent.as_actor().exploration = parl_algos.agents.EpsilonGreedy(0.0, 0.0)
        algorithm.optimizer = SGD(algorithm.model.parameters(), 0.5)
        algorithm.lr = 0.125

    settings = {"steps": 2, "num_envs": 1, "hidden_sizes": 4}
    train("dqn", Counter, tmp_path / "dqn", callbacks=[change], **settings)
    agent = train("dqn", Counter, tmp_path / "dqn", resume=True, steps=4)
    assert (type(agent.alg.optimizer), agent.alg.optimizer.lr) == (SGD, 0.125)
    obs = np.ones((50, 2), np.float32)
    assert np.array_equal(agent.sample(obs), agent.predict(obs))
    for alpha in ("auto", 0.2):
        callbacks = [lambda run: setattr(run.agent.alg, "alpha", 0.5)]
        run_dir = tmp_path / str(alpha)
        train("sac", "Pendulum-v1", run_dir, alpha=alpha, callbacks=callbacks, **settings)
        assert parl_algos.load(run_dir).alg.alpha == pytest.approx(0.5)


def test_a_later_edit_a_schedule_and_a_constructor_keep_their_say(tmp_path):
    train("ppo", Counter, tmp_path, lr_schedule="linear", callbacks=[steer], **PPO)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "clip_param": 0.3}))
    agent = parl_algos.load(tmp_path)
    assert (agent.alg.clip_param, agent.alg.optimizer.lr) == (0.3, 0.02)
    assert agent.alg.optimizer.lr_factor == 1
    agent.alg.optimizer.lr = 0.7
    agent.restore(tmp_path / "checkpoints" / "step-000000000024.safetensors")
    assert agent.alg.optimizer.lr == 0.7


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda run: setattr(run.agent.alg, "lr", 0.1), r"never reads.*alg\.optimizer\.lr"),
        (lambda run: setattr(run.agent.alg, "clip_range", 0.1), r"never reads.*alg\.clip_param"),
        (lambda run: setattr(run.agent, "epsilon", 0.1), r"never reads(?!.*epsilon)"),
        (lambda run: setattr(run.agent.alg, "clip_parm", 0.1), "Did you mean 'clip_param'"),
        (lambda run: setattr(run.agent.alg.optimizer, "rate", 0.1), "Adam never reads"),
        (lambda run: setattr(run.agent.alg, "copy", paddle.nn.Linear(1, 1)), "opened again"),
        (lambda run: setattr(run, "settings", run.settings), r"cannot replace run\.settings"),
        (lambda run: setattr(run, "stop", True), r"call it, as run\.stop\(\)"),
    ],
)
def test_a_change_that_could_not_work_is_refused_and_the_run_goes_on(tmp_path, action, message):
    with pytest.raises(InputError, match=message):
        train("ppo", Counter, tmp_path, callbacks=[action], **PPO)
    assert saved_step(tmp_path) == 6
    train("ppo", Counter, tmp_path, resume=True, steps=12)


@pytest.mark.slow
def test_an_exploration_that_collectors_would_not_get_is_refused(tmp_path):
    def change(run):
        run.agent.as_actor().exploration = parl_algos.agents.EpsilonGreedy(0.0, 0.0)

    with pytest.raises(InputError, match="each collector explores with one of its own"):
        train("dqn", Counter, tmp_path, steps=4, num_envs=1, collectors=1, callbacks=change)


def test_a_container_that_has_grown_is_not_resumed_without_its_state(tmp_path):
    def grow(run):
        run.agent.alg.optimizers["rest"].append(SGD(run.agent.alg.temperatures))

    settings = {**SHORT, "rollout_steps": 4, "steps": 8}
    train(Weighted, "CartPole-v1", tmp_path, callbacks=[grow], **settings)
    with pytest.raises(InputError, match=r"do not both have optimizers\.rest\.1"):
        train(Weighted, "CartPole-v1", tmp_path, resume=True, steps=16)


def test_a_counter_may_start_in_the_class_but_must_exist():
    class Counting(Algorithm):
        counters = ("calls",)
        calls = 0

    first, second = Counting(), Counting()
    first.calls += 2
    second.load_state_dict(first.state_dict())
    assert second.calls == 2
    first.counters = ("cals",)
    with pytest.raises(InputError, match=r"'cals', which is not set.*Did you mean 'calls'"):
        first.state_dict()


async def awaited(run):
    pass


def yielding(run):
    yield


class NoSubclass:
    def on_update(self, run):
        pass


def with_method(name, method=lambda self, run: None):
    return type("Mine", (Callback,), {name: method})()


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (with_method("on_step"), "no run calls Mine.on_step.*Here it is 'on_update'"),
        (with_method("_on_step"), "no run calls Mine._on_step"),
        (with_method("on_evaluate"), "Did you mean 'on_evaluation'"),
        (with_method("after_update"), "no run calls"),
        (with_method("__call__"), "no run calls"),
        (with_method("update"), "no run calls"),
        (with_method("on_end", lambda self: None), "on_end must take one argument"),
        (with_method("on_end", staticmethod(awaited)), "async or a generator"),
        (awaited, "async or a generator"),
        (yielding, "async or a generator"),
        (lambda local_values, global_values: True, "must take one argument"),
        (NoSubclass(), "must be a subclass of"),
        (Callback, r"pass Callback\(\)"),
        ("on_update", "must be a Callback or a function"),
    ],
)
def test_a_callback_that_no_run_would_call_is_refused_at_once(tmp_path, callback, message):
    with pytest.raises(UserError, match=message):
        train("a2c", Counter, tmp_path / "run", callbacks=[callback], **SHORT)
    assert not (tmp_path / "run").exists()


def test_a_callback_may_come_alone_and_have_helpers(tmp_path):
    class Mine(Callback):
        on_gpu = False

        def __init__(self):
            self.steps = []

        def on_update(self, run):
            self._on_news(run.step)

        def _on_news(self, step):
            self.steps.append(step)

        def summary(self):
            return self.steps

    mine = Mine()
    train("a2c", Counter, tmp_path, callbacks=mine, **SHORT)
    assert mine.summary() == [6, 12, 18, 24]


def until_twelve(run):
    return False if run.step == 12 else None


@pytest.mark.parametrize(
    ("callback", "last_step"),
    [
        (until_twelve, 12),
        (lambda run: run.step < 12, 12),
        (lambda run: run.step < 12 and run.seconds < 1e9, 12),
        (with_method("on_update", lambda self, run: np.int64(run.step) < 12), 12),
        (stop_at(18), 18),
    ],
)
def test_false_stops_a_run_where_it_is_an_answer(tmp_path, callback, last_step):
    train("a2c", Counter, tmp_path, callbacks=[callback], **SHORT)
    assert saved_step(tmp_path) == last_step


def test_errors_and_lines_name_keywords(tmp_path, capsys):
    with pytest.raises(Crash):
        train("a2c", Counter, tmp_path, callbacks=[crash_at(12)], progress=True, **SHORT)
    assert f"Saved step 12 in {tmp_path}; resume=True goes on" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"Pass resume=True .* another run_dir"):
        train("a2c", Counter, tmp_path, **SHORT)
