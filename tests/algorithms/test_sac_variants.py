"""SAC with discrete choices, and CrossQ."""

import itertools

import gymnasium
import numpy as np
import paddle
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

from parl_algos import evaluate, load
from parl_algos.algorithms import CrossQ, DiscreteSAC
from parl_algos.data import Experience
from parl_algos.errors import InputError
from parl_algos.models import ActorQCritic, RenormalizedActorQCritic
from parl_algos.run import export
from tests.algorithms.test_quantiles import BOX, give_always, one_row
from tests.logs.toys import Dial, dial_log
from tests.tasks import same_weights, train


def discrete_sac(space, logits, values, **options):
    model = ActorQCritic(BOX, space, (4,), stochastic=True, seed=0)
    algorithm = DiscreteSAC(model, space, gamma=1.0, seed=0, **options)
    give_always(model.actor, logits)
    for critic in model.critics:
        give_always(critic, np.zeros_like(values))
    # The lower critic counts.
    give_always(algorithm.target_model.critics[0], np.add(values, 1))
    give_always(algorithm.target_model.critics[1], values)
    return algorithm


def soft_value(algorithm, action, **extras):
    return algorithm.update(one_row(action, 0.0, **extras)).td_error.item()


def test_the_soft_value_is_the_exact_expectation():
    algorithm = discrete_sac(spaces.Discrete(2), [0, 0], [1, 3], alpha=0.5)
    assert soft_value(algorithm, 0) == pytest.approx(2.3466, abs=1e-4)


def test_an_illegal_action_adds_neither_value_nor_entropy():
    algorithm = discrete_sac(spaces.Discrete(3), [0, 9, 0], [1, 100, 3], alpha=0.5)
    mask = paddle.to_tensor([[True, False, True]])
    found = soft_value(algorithm, 0, action_mask=mask, next_action_mask=mask)
    assert found == pytest.approx(2.3466, abs=1e-4)


def test_several_choices_equal_a_sum_over_all_their_combinations():
    rng = np.random.default_rng(0)
    logits, values = rng.normal(size=5), rng.normal(size=(2, 3))
    first, second = (np.exp(part) / np.exp(part).sum() for part in (logits[:2], logits[2:]))
    expected = sum(
        first[i] * second[j] * (values[i, j] - 0.5 * np.log(first[i] * second[j]))
        for i, j in itertools.product(range(2), range(3))
    )
    algorithm = discrete_sac(spaces.MultiDiscrete([2, 3]), logits, values, alpha=0.5)
    assert soft_value(algorithm, [1, 2]) == pytest.approx(expected, abs=1e-5)


def test_the_temperature_stands_still_where_only_one_action_is_legal():
    algorithm = discrete_sac(spaces.Discrete(3), [0, 0, 0], [1, 2, 3], alpha="auto")
    before = algorithm.alpha
    mask = paddle.to_tensor([[False, True, False]])
    for _ in range(3):
        soft_value(algorithm, 1, action_mask=mask, next_action_mask=mask)
    assert algorithm.alpha == before


class Gearbox(gymnasium.Env):
    """Each gear is best at a throttle of its own. The third pays most, but is at times broken."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Dict(gear=spaces.Discrete(3, start=1), throttle=spaces.Box(0, 100, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.works = self.np_random.random() < 0.5
        return np.float32([self.works]), {"action_mask": np.array([1, 1, self.works], bool)}

    def step(self, action):
        gear, throttle = action["gear"], action["throttle"][0]
        if gear == 3 and not self.works:
            raise ValueError("that gear is broken")
        return np.float32([0]), gear - abs(throttle - 25 * gear) / 25, True, False, {}


@pytest.mark.slow
def test_sac_learns_a_choice_with_a_number_and_exports_it(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("paddle2onnx")
    agent = train("sac", Gearbox, tmp_path / "run", steps=6000, hidden_sizes=(64, 64), eval_every=0)
    obs, masks = np.float32([[0], [1]]), np.array([[1, 1, 0], [1, 1, 1]], bool)
    action = agent.predict(obs, action_mask=masks)
    assert_array_equal(action["gear"], [2, 3])
    assert_allclose(action["throttle"], [[50], [75]], atol=8)

    export(agent, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    gear, throttle = session.run(None, {"obs": obs, "action_mask": masks})
    assert_array_equal(gear, action["gear"])
    assert_allclose(throttle, action["throttle"], rtol=1e-4)


TINY = {"hidden_sizes": 8, "batch_size": 4, "warmup_steps": 16, "updates_per_step": 1}
RESUMED = {
    "mixed": ("sac", Gearbox, {}),
    "recurrent": ("sac", "CartPole-v1", {"recurrent": True, "sequence_length": 2}),
    "qrdqn": ("qrdqn", "CartPole-v1", {"lr_decay": False, "epsilon_steps": 20}),
    "tqc": ("tqc", Dial, {"recurrent": True, "sequence_length": 2}),
    "crossq": ("crossq", Dial, {"critic_sizes": 8, "renormalize_after": 10}),
    "td7": ("td7", Dial, {"policy_checkpoints": True, "num_envs": 2}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", RESUMED)
def test_a_run_resumes_bit_for_bit_and_its_policy_file_acts_alike(case, tmp_path):
    algo, env, settings = RESUMED[case]
    whole = train(algo, env, tmp_path / "whole", steps=48, **TINY, **settings)
    train(algo, env, tmp_path / "cut", steps=32, **TINY, **settings)
    resumed = train(algo, env, tmp_path / "cut", steps=48, resume=True)
    assert same_weights(resumed.get_weights(), whole.get_weights())
    (file,) = export(resumed, tmp_path / "policy.safetensors")
    assert evaluate(load(file), env, 2) == evaluate(whole, env, 2)


@pytest.mark.parametrize("algo", ["sac", "qrdqn"])
@pytest.mark.parametrize("keyword", ["dataset", "demos"])
def test_discrete_learners_keep_near_recorded_choices(algo, keyword, tmp_path):
    fast = {"actor_lr": 0.01} if algo == "sac" else {"lr": 0.01, "quantiles": 4}
    length = {"steps": 300} if keyword == "dataset" else {"demo_updates": 300, "steps": 4}
    settings = {
        keyword: dial_log(discrete=True),
        "env_kwargs": {"discrete": True},
        **length,
        **fast,
    }
    agent = train(algo, Dial, tmp_path, hidden_sizes=16, batch_size=32, **settings)
    assert_array_equal(agent.predict([[105], [150], [195]]), [1, 2, 3])


def test_sac_refuses_a_number_without_bounds_beside_a_choice(tmp_path):
    class Unbounded(Gearbox):
        action_space = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, np.inf, (1,))])

    with pytest.raises(InputError, match="finite bounds on every Box"):
        train("sac", Unbounded, tmp_path, steps=10)


def crossq(**options):
    model = RenormalizedActorQCritic(BOX, BOX, (4,), (6,), seed=0)
    return CrossQ(model, gamma=0.5, alpha=0.0, seed=0, **options)


def rows(seed):
    obs, action, next_obs = np.random.default_rng(seed).uniform(-1, 1, (3, 8, 1)).astype("float32")
    columns = obs, action, obs[:, 0], np.ones(8, "float32"), next_obs + 2
    return Experience(*map(paddle.to_tensor, columns), None)


def critic_in_numpy(critic, x, renormalizes):
    """Algorithm 1 of Ioffe (2017), before each of the two layers."""
    running = np.split(critic.moments.numpy(), [2], axis=1)
    for index, (running_mean, running_variance) in enumerate(running):
        deviation, running_deviation = np.sqrt(x.var(0) + 1e-3), np.sqrt(running_variance + 1e-3)
        r = np.clip(deviation / running_deviation, 1 / 3, 3) if renormalizes else 1
        d = np.clip((x.mean(0) - running_mean) / running_deviation, -5, 5) if renormalizes else 0
        x = (x - x.mean(0)) / deviation * r + d
        x = x * critic.scales[index].numpy() + critic.shifts[index].numpy()
        x = x @ critic.layers[index].weight.numpy() + critic.layers[index].bias.numpy()
        x = x if index else x.clip(min=0)
    return x[:, 0]


@pytest.mark.parametrize("renormalize_after", [0, 100])
def test_crossq_normalises_both_halves_together_and_is_its_own_target(renormalize_after):
    algorithm = crossq(renormalize_after=renormalize_after)
    model = algorithm.model
    assert algorithm.target_model is model
    give_always(model.actor, [0.3, -20])
    for seed in range(2):
        algorithm.update(rows(seed))
    batch = rows(2)
    now = np.hstack([batch.obs, batch.action])
    then = np.hstack([batch.next_obs, np.full((8, 1), np.tanh(0.3))])
    both = np.vstack([now, then])
    q1, q2 = (critic_in_numpy(each, both, renormalize_after == 0) for each in model.critics)
    before = model.critics[0].moments.numpy()[:, :2]

    expected = batch.reward.numpy() + 0.5 * np.minimum(q1, q2)[8:] - q1[:8]
    assert_allclose(algorithm.update(batch).td_error, expected, atol=1e-5)
    moved = 0.99 * before + 0.01 * np.stack([both.mean(0), both.var(0)])
    assert_allclose(model.critics[0].moments.numpy()[:, :2], moved, atol=1e-6)


def test_crossq_steps_its_actor_at_every_third_update():
    algorithm = crossq()
    steps = ["actor_loss" in algorithm.update(rows(seed)).losses for seed in range(6)]
    assert steps == [False, False, True] * 2
