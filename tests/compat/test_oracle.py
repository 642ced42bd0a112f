"""From the same weights, batches and noise, our algorithms and PARL's make the same 20 updates."""

import copy
import functools
import inspect

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose

from parl_algos import algorithms
from parl_algos.core import kernel_status, pure

BATCH, OBS, ACT = 16, 5, 3
RATES = {"gamma": 0.9, "tau": 0.1, "actor_lr": 3e-3, "critic_lr": 1e-2}
FIXED_TEMPERATURE = {"with_automatic_entropy_tuning": False, "alpha": 0.3}
IMPALA = {
    "sample_batch_steps": 4,
    "gamma": 0.9,
    "vf_loss_coeff": 0.5,
    "clip_rho_threshold": 1.5,
    "clip_pg_rho_threshold": 0.8,
}


def tensors(*arrays):
    return [paddle.to_tensor(a.astype("float32") if a.dtype == float else a) for a in arrays]


def rollout(rng, update):
    # Every other batch has gradients that the clipping at 40 shortens.
    advantages, targets = rng.normal(size=(2, BATCH)) * (20 if update % 2 else 0.5)
    obs, actions = rng.normal(size=(BATCH, OBS)), rng.integers(ACT, size=BATCH)
    return *tensors(obs, actions, advantages, targets), 1e-2 * (1 - update / 20), -0.05


def transitions(rng, update):
    obs, next_obs = rng.normal(size=(2, BATCH, OBS))
    action, reward = rng.uniform(-1, 1, (BATCH, ACT)), rng.normal(size=(BATCH, 1))
    return tensors(obs, action, reward, next_obs, (rng.random((BATCH, 1)) < 0.3).astype(float))


def choices(rng, update):
    obs, _, *rest = transitions(rng, update)
    return obs, paddle.to_tensor(rng.integers(ACT, size=(BATCH, 1))), *rest


def episode(rng, update):
    actions = rng.integers(ACT, size=(BATCH, 1))
    return tensors(rng.normal(size=(BATCH, OBS)), actions, rng.normal(size=(BATCH, 1)))


def minibatch(rng, update, continuous=False):
    obs = rng.normal(size=(BATCH, OBS))
    actions = rng.normal(0, 0.6, (BATCH, ACT)) if continuous else rng.integers(ACT, size=BATCH)
    values, returns, advantages = rng.normal(size=(3, BATCH)) * (3 if update % 2 else 0.1)
    log_probs = rng.normal(-3 if continuous else -1.1, 0.3, BATCH)
    return *tensors(obs, actions, values, returns, log_probs, advantages), 3e-3 * (1 - update / 20)


def fragments(rng, update):
    obs, actions = rng.normal(size=(BATCH, OBS)), rng.integers(ACT, size=BATCH)
    rewards = rng.normal(size=BATCH) * (20 if update % 2 else 0.5)
    logits, dones = rng.normal(size=(BATCH, ACT)), rng.random(BATCH) < 0.2
    return *tensors(obs, actions, logits, rewards, dones), 1e-2 * (1 - update / 20), -0.05


def share_noise(monkeypatch, algorithm):
    """Make Paddle's draws, which PARL uses, repeat those of our algorithm's generator."""
    rng = copy.deepcopy(algorithm.rng)

    def draw(shape, **_):
        return paddle.to_tensor(rng.standard_normal(tuple(shape), np.float32))

    monkeypatch.setattr(paddle, "uniform", lambda shape: tensors(rng.uniform(-1, 1, shape))[0])
    monkeypatch.setattr(paddle, "randn", draw)
    monkeypatch.setattr(paddle.distribution.normal.random, "gaussian", draw)


def numbers(result):
    if isinstance(result, tuple) and hasattr(result[0], "vtrace_returns"):
        loss, kl = result
        scalars = loss.total_loss, loss.pi_loss, loss.vf_loss, loss.entropy, kl
        returns = loss.vtrace_returns.vs, loss.vtrace_returns.pg_advantages
        return np.concatenate([x.numpy().ravel() for x in (*scalars, *returns)])
    return np.hstack([np.array(x) for x in result]) if isinstance(result, tuple) else result.numpy()


@pytest.mark.parametrize(
    ("name", "network", "settings", "batch"),
    [
        ("A2C", "ActorCritic", {"vf_loss_coeff": 0.5}, rollout),
        ("PPO", "ActorCritic", {}, minibatch),
        ("PPO", "ActorCritic", {"use_clipped_value_loss": False, "norm_adv": False}, minibatch),
        (
            "PPO",
            "Deviations",
            {"clip_param": 0.2, "continuous_action": True},
            functools.partial(minibatch, continuous=True),
        ),
        ("DDPG", "OneCritic", RATES, transitions),
        ("TD3", "TwinCritics", {**RATES, "policy_noise": 0.4, "policy_freq": 3}, transitions),
        ("SAC", "Gaussian", {**RATES, "alpha": 0.2}, transitions),
        ("OAC", "Gaussian", {**RATES, "alpha": 0.2, "beta": 4.0, "delta": 2.0}, transitions),
        ("CQL", "Gaussian", {**RATES, "policy_eval_start": 10}, transitions),
        ("CQL", "Gaussian", {**RATES, **FIXED_TEMPERATURE, "policy_eval_start": 0}, transitions),
        ("CQL", "Gaussian", {**RATES, "with_lagrange": True, "min_q_version": 2}, transitions),
        ("IMPALA", "ActorCritic", IMPALA, fragments),
        ("DQN", "Softmax", {"gamma": 0.9, "lr": 1e-2}, choices),
        ("DDQN", "Softmax", {"gamma": 0.9, "lr": 1e-2}, choices),
        ("PolicyGradient", "Softmax", {"lr": 1e-2}, episode),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
def test_same_losses_and_weights(
    parl, networks, monkeypatch, descents, traced, name, network, settings, batch
):
    for kind in vars(networks).values() if traced else ():
        if isinstance(kind, type):
            for method in filter(inspect.isfunction, vars(kind).values()):
                monkeypatch.setattr(method, "__dict__", {})  # So that the mark goes again.
            pure(kind)
    paddle.seed(0)
    model = getattr(networks, network)(OBS, ACT)
    start = model.get_weights()
    theirs = getattr(parl.algorithms, name)(copy.deepcopy(model), **settings)
    ours = getattr(algorithms, name)(model, **settings)
    if name in ("TD3", "SAC", "OAC", "CQL"):
        ours.rng = np.random.default_rng(1)
        share_noise(monkeypatch, ours)
    rng = np.random.default_rng(0)
    for update in range(20):
        args = batch(rng, update)
        assert_allclose(numbers(ours.learn(*args)), numbers(theirs.learn(*args)), 1e-4, 1e-5)
        if "DQN" in name and update == 8:
            for side in (ours, theirs):
                side.sync_target()
                side.optimizer.set_lr(side.optimizer.get_lr() / 2)
    # The learn of those two calls minimize.
    can_trace = kernel_status().startswith("native")
    if traced and can_trace and name not in ("IMPALA", "PolicyGradient"):
        assert descents.on_tape >= 20
        assert not descents.eager
    for part in {"model", "target_model"} & set(vars(theirs)):
        found, expected = (getattr(side, part).get_weights() for side in (ours, theirs))
        for key in start:
            assert_allclose(found[key], expected[key], atol=2e-5, err_msg=f"{part}.{key}")
            assert np.abs(found[key] - start[key]).max() > 5e-4, f"{part}.{key} hardly moved"
    if name == "IMPALA":  # PARL's has no predict.
        assert_allclose(ours.sample(args[0]), theirs.sample(args[0]), atol=1e-4)
    else:
        assert_allclose(numbers(ours.predict(args[0])), numbers(theirs.predict(args[0])), atol=1e-4)


@pytest.mark.parametrize("continuous", [False, True])
def test_ppo_samples_in_parls_shapes(parl, networks, continuous):
    model = (networks.Deviations if continuous else networks.ActorCritic)(OBS, ACT)
    obs = paddle.randn([BATCH, OBS])
    ours, theirs = (
        side.PPO(model, continuous_action=continuous).sample(obs)
        for side in (algorithms, parl.algorithms)
    )
    assert [(x.shape, x.dtype) for x in ours] == [(x.shape, x.dtype) for x in theirs]
    for deterministic in (0, 3):
        assert_allclose(ours[deterministic].numpy(), theirs[deterministic].numpy(), 1e-5)


def test_returns_and_schedules(parl):
    from parl_algos import utils

    rng = np.random.default_rng(0)
    for length in (1, 2, 50):
        args = *rng.normal(size=(2, length)), rng.normal(size=1), 0.99, 0.9
        assert_allclose(utils.calc_gae(*args), parl.utils.calc_gae(*args), rtol=1e-12)
    for name, args in [
        ("LinearDecayScheduler", (0.5, 20)),
        ("PiecewiseScheduler", ([(0, 1.0), (6, 2.0), (13, 3.0)],)),
    ]:
        ours, theirs = (getattr(side, name)(*args) for side in (utils, parl.utils))
        assert [ours.step(3) for _ in range(9)] == [theirs.step(3) for _ in range(9)]
