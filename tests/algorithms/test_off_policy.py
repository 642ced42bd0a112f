import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose

from parl_algos.algorithms import DDPG, SAC, TD3
from parl_algos.core.weights import get_weights
from parl_algos.data import Experience
from parl_algos.errors import InputError, InputTypeError
from tests.tasks import same_weights


def summing(inputs, outputs=1):
    ones = paddle.ParamAttr(initializer=paddle.nn.initializer.Constant(1.0))
    return paddle.nn.Linear(inputs, outputs, weight_attr=ones, bias_attr=False)


class Sums(paddle.nn.Layer):
    """The policy sums the observation, and each critic the observation and the action."""

    def __init__(self, critics=1, actions=1):
        super().__init__()
        self.actor = summing(4, actions)
        self.critics = paddle.nn.LayerList([summing(4 + actions) for _ in range(critics)])

    def policy(self, obs):
        return self.actor(obs)

    def value(self, obs, action):
        self.seen = action.numpy()
        values = [critic(paddle.concat([obs, action], 1)) for critic in self.critics]
        return values if len(values) > 1 else values[0]

    def Q1(self, obs, action):
        return self.value(obs, action)[0]

    def get_actor_params(self):
        return self.actor.parameters()

    def get_critic_params(self):
        return self.critics.parameters()


class StochasticSums(Sums):
    def policy(self, obs):
        return self.actor(obs), paddle.zeros_like(self.actor(obs))


def batch(action=1.0, reward=3.5, next_obs=2.0, discount=1.0, obs=1.0, rows=1, actions=1):
    shapes = [(rows, 4), (rows, actions), (rows,), (rows,), (rows, 4)]
    values = obs, action, reward, discount, next_obs
    tensors = [paddle.full(list(shape), v) for shape, v in zip(shapes, values, strict=True)]
    return Experience(*tensors, tensors[3] == 0)


def five(rows):
    return rows.obs, rows.action, rows.reward, rows.next_obs, 1 - rows.discount


@pytest.mark.parametrize(
    ("action", "reward", "next_obs", "discount", "target"),
    [
        (-0.5, 3, 1, 1, 7),
        (-0.5, 4, 1, 1, 8),
        (2, 3.5, 2, 1, 11.5),
        (2, 3.5, 2, 0, 3.5),
        (2, 3.5, 2, 0.25, 5.5),
    ],
)
def test_ddpg_targets(action, reward, next_obs, discount, target):
    update = DDPG(Sums(), gamma=0.5).update(batch(action, reward, next_obs, discount))
    assert_allclose(update.td_error.numpy() + 4 + action, [target])


def test_ddpg_loss_and_gradient():
    loss, _ = DDPG(Sums(), gamma=0.5).learn(*five(batch(action=2)))
    assert (loss.item(), loss.dtype) == (30.25, paddle.float32)
    alg = DDPG(Sums(), gamma=0.5)
    alg.learn(*five(batch(action=1)))
    assert_allclose(alg.model.critics[0].weight.grad, np.full((5, 1), -13))


def test_ddpg_actor_sees_the_updated_critic_and_targets_follow():
    alg = DDPG(Sums(), gamma=0.5, tau=0.25, actor_lr=0.5, critic_lr=1.0)
    _, actor_loss = alg.learn(*five(batch()))
    # Weights of 2, on four 1s and an action of 4.
    assert_allclose(actor_loss.item(), -16, rtol=1e-5)
    assert_allclose(alg.target_model.critics[0].weight.numpy(), 1.25, rtol=1e-5)
    assert_allclose(alg.target_model.actor.weight.numpy(), 1.125, rtol=1e-5)
    alg.sync_target(decay=0)
    assert same_weights(get_weights(alg.target_model), alg.get_weights())


@pytest.mark.parametrize(
    ("algorithm", "model"), [(DDPG, Sums), (TD3, lambda: Sums(2)), (SAC, lambda: StochasticSums(2))]
)
class TestEach:
    @pytest.mark.parametrize("part", ["actor", "critic"])
    def test_a_step_changes_its_own_network_alone(self, algorithm, model, part):
        alg = algorithm(model(), tau=0, **{"actor_lr": 0, "critic_lr": 0, f"{part}_lr": 0.1})
        for _ in range(2):
            alg.update(batch(obs=0.1))
        changed = {name for name, array in alg.get_weights().items() if (array != 1).any()}
        assert changed == {name for name in alg.get_weights() if name.startswith(part)}
        assert all((array == 1).all() for array in get_weights(alg.target_model).values())

    def test_columns_and_rows_give_one_loss(self, algorithm, model):
        rng, losses = np.random.default_rng(0), []
        obs, action, reward = rng.normal(size=(3, 4)), rng.normal(size=(3, 1)), np.array([1, 5, 9])
        for shape in [(3,), (3, 1)]:
            paddle.seed(1)
            loss = algorithm(model()).learn(
                obs, action, reward.reshape(shape), obs, np.reshape([0, 1, 0], shape)
            )
            losses.append((loss[0] if isinstance(loss, tuple) else loss).item())
        assert losses[0] == losses[1]
        with pytest.raises(InputError, match=r"reward must have shape \[3\]"):
            algorithm(model()).learn(obs, action, [1, 2], obs, [0, 0, 0])

    def test_weights_scale_each_rows_loss(self, algorithm, model):
        rows = batch(reward=0, discount=0, rows=2)  # Each critic is off by 5.
        update = algorithm(model()).update(rows, paddle.to_tensor([0.0, 0.5]))
        assert update.losses["critic_loss"].item() == 6.25 * len(model().critics)
        assert update.td_error.tolist() == [-5, -5]


def test_td3_adds_both_losses():
    assert TD3(Sums(2)).learn(*five(batch(reward=6, discount=0))).item() == 2


def test_td3_target_is_the_smaller_critic_at_a_clipped_action():
    alg = TD3(Sums(2), gamma=0.5, policy_noise=0)
    alg.target_model.critics[1].weight.set_value(np.full((5, 1), 0.5, "float32"))
    # The action 8 is clipped to 1; the critics give 9 and 4.5; the model's own gives 5.
    assert alg.update(batch()).td_error.tolist() == [3.5 + 0.5 * 4.5 - 5]


def test_td3_noise_is_fresh_for_each_row_dimension_and_call():
    alg, seen = TD3(Sums(2, actions=3), policy_noise=0.2, noise_clip=0.3, seed=0), []
    for _ in range(2):
        alg.update(batch(next_obs=0, rows=300, actions=3))
        seen.append(alg.target_model.seen)
    noise = np.array(seen)
    inside = noise[np.abs(noise) < 0.299]
    assert len(np.unique(inside)) == len(inside)
    assert_allclose([noise.min(), noise.max()], [-0.3, 0.3], rtol=1e-5)
    assert len(inside) / noise.size == pytest.approx(0.865, abs=0.03)  # Within 1.5 deviations.


def test_td3_delays_the_actor_and_the_targets():
    alg, moved = TD3(Sums(2), policy_freq=2), []
    for _ in range(4):
        before = alg.model.actor.weight.numpy(), alg.target_model.critics[0].weight.numpy()
        alg.learn(*five(batch()))
        after = alg.model.actor.weight.numpy(), alg.target_model.critics[0].weight.numpy()
        moved.append([bool((a != b).any()) for a, b in zip(before, after, strict=True)])
    assert moved == [[False, False], [True, True]] * 2


def test_td3_cloning_term():
    alg = TD3(Sums(2), critic_lr=0, policy_freq=1, bc_alpha=2.5)
    # Q is 8, so its term is -2.5; the policy's 4 is 3 from the data's action.
    assert_allclose(alg.update(batch()).losses["actor_loss"].item(), -2.5 + 9)


def test_td3_names_what_the_model_lacks():
    class MyModel(Sums):
        Q1 = None

    with pytest.raises(
        InputTypeError, match=r"TD3 needs model.Q1\(obs, action\), which MyModel does not"
    ):
        TD3(MyModel(2))
    with pytest.raises(InputTypeError, match="two tensors"):
        TD3(Sums(1)).update(batch(rows=2))


def test_targets_run_in_eval_mode_and_their_statistics_follow():
    model = Sums()
    model.actor = paddle.nn.Sequential(paddle.nn.BatchNorm1D(4), paddle.nn.Dropout(0.5), summing(4))
    alg = DDPG(model, tau=0.5)
    alg.learn(*five(batch(obs=10, next_obs=-99, rows=4)))
    assert_allclose(alg.get_weights()["actor.0._mean"], 1, rtol=1e-5)
    assert_allclose(get_weights(alg.target_model)["actor.0._mean"], 0.5, rtol=1e-5)
    obs = paddle.randn([50, 4])
    assert (alg.target_model.policy(obs) == alg.target_model.policy(obs)).all()


class NoNoise:
    def standard_normal(self, shape, dtype):
        return np.zeros(shape, dtype)


def test_sac_worked_update():
    alg = SAC(StochasticSums(2), gamma=0.5, alpha="auto", actor_lr=0.1, critic_lr=0)
    alg.rng = NoNoise()
    losses, td_error = alg.update(batch(obs=0, next_obs=0, action=1, reward=3))
    # The action is 0, so Q is 0 and log_prob is -0.918939; the temperature starts at 1.
    assert_allclose(td_error.numpy(), [3 + 0.5 * 0.918939 - 1], rtol=1e-5)
    assert_allclose(losses["actor_loss"].item(), -0.918939, rtol=1e-5)
    # The entropy is above its target of -1, so Adam's first step lowers log alpha by its rate.
    assert_allclose(alg.alpha, np.exp(-0.1), rtol=1e-5)
    assert_allclose(
        alg.state_dict()["alpha_optimizer"]["moments"]["mean.0"], [0.1918939], rtol=1e-5
    )


def test_sac_temperature_rises_for_a_saturated_policy_and_a_fixed_one_stays():
    auto, fixed = (SAC(StochasticSums(2), alpha=alpha, actor_lr=0.1) for alpha in ("auto", 0.3))
    for alg in (auto, fixed):
        alg.rng = NoNoise()
        action, log_prob = alg.sample(paddle.full([1, 4], 12.5))
        assert_allclose([action.item(), log_prob.item()], [1, 97.694767], rtol=1e-5)
        alg.update(batch(obs=12.5))
    assert_allclose([auto.alpha, fixed.alpha], [np.exp(0.1), 0.3], rtol=1e-5)
    with pytest.raises(InputError, match="a number or 'auto', got 'learn'"):
        SAC(StochasticSums(2), alpha="learn")
