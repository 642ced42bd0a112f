import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose

from parl_algos.algorithms import A2C, PolicyGradient
from parl_algos.errors import InputError, InputTypeError, NonFiniteError

OBS = paddle.zeros([2, 1])


class Table(paddle.nn.Layer):
    """A plain layer whose outputs are its parameters, all zero at first."""

    def __init__(self, continuous=False):
        super().__init__()
        zero = paddle.nn.initializer.Constant(0.0)
        self.out, self.log_std, self.v = (
            self.create_parameter([n], default_initializer=zero) for n in (2, 2, 1)
        )
        self.continuous = continuous

    def policy(self, obs):
        return (obs + self.out, self.log_std) if self.continuous else obs + self.out

    def value(self, obs):
        return obs + self.v

    def policy_and_value(self, obs):
        return self.policy(obs), self.value(obs)

    def forward(self, obs):
        return (
            self.policy(obs) if self.continuous else paddle.nn.functional.softmax(self.policy(obs))
        )


@pytest.mark.parametrize("shape", [(2,), (2, 1)])
def test_a2c_worked_losses(shape):
    actions, advantages, targets = (np.reshape(x, shape) for x in ([0, 1], [1, 2], [1, 3]))
    losses = A2C(Table(), 0.5).learn(OBS, actions, advantages, targets, 1e-3, -0.01)
    assert_allclose([x.item() for x in losses], [4.56558, 2.07944, 5, 1.38629], rtol=1e-5)


def test_a2c_continuous_losses_sum_over_dimensions():
    losses = A2C(Table(True), 0.5).learn(OBS, [[0, 0], [3, 1]], [1, 2], [0, 0], 1e-3, 0)
    # log 2π = 1.837877 for a row at the mean; the second row is 5 further down.
    assert_allclose(
        [x.item() for x in losses[1:]], [1.837877 + 2 * 6.837877, 0, 5.675754], rtol=1e-5
    )


def test_a2c_steps_at_the_given_rate_toward_the_better_action():
    alg = A2C(Table())
    alg.learn(OBS, [0, 1], [1, 2], [1, 3], 0.125, 0)
    assert_allclose(alg.model.out.numpy(), [-0.125, 0.125], rtol=1e-5)
    assert alg.predict(OBS).tolist() == [1, 1]
    probs, values = alg.prob_and_value(OBS)
    assert_allclose(probs.numpy()[0], [0.437823, 0.562177], rtol=1e-5)
    assert_allclose([values.numpy(), alg.value(OBS).numpy()], 0.125, rtol=1e-5)


def test_a2c_clips_gradients_to_40():
    alg = A2C(Table())
    alg.learn(OBS, [0, 1], [0, 0], [1000, 1000], 1e-3, 0)
    assert_allclose(alg.optimizer.state_dict()["moments"]["mean.2"], [-4], rtol=1e-5)


def test_a2c_refuses_bad_batches_before_any_change():
    alg = A2C(Table())
    with pytest.raises(InputError, match=r"advantages must have shape \[2\]"):
        alg.learn(OBS, [0, 1], [1, 2, 3], [1, 3], 1e-3, 0)
    with pytest.raises(NonFiniteError):
        alg.learn(OBS, [0, 1], [1, np.nan], [1, 3], 1e-3, 0)
    assert not any(array.any() for array in alg.get_weights().values())


def test_a_missing_method_is_named():
    with pytest.raises(
        InputTypeError, match=r"A2C needs model.policy\(obs\), which Linear does not"
    ):
        A2C(paddle.nn.Linear(1, 1))
    with pytest.raises(InputTypeError, match=r"model.forward\(obs\), which Layer does not"):
        PolicyGradient(paddle.nn.Layer())
    with pytest.raises(InputTypeError, match="model must be a Paddle layer, got dict"):
        A2C({})


def test_reinforce_loss_is_a_mean():
    alg = PolicyGradient(Table(), 0.5)
    assert_allclose(alg.learn(OBS, [[0], [1]], [[1], [2]]).item(), 1.5 * np.log(2), rtol=1e-6)
    assert_allclose(alg.predict(OBS).numpy()[0], [0.268941, 0.731059], rtol=1e-5)
    loss = PolicyGradient(Table(True)).learn(OBS, [[0, 0], [3, 1]], [1, 2])
    assert_allclose(loss.item(), (1.837877 + 2 * 6.837877) / 2, rtol=1e-5)
