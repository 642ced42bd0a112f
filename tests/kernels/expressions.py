"""Random losses, made of the operations that a tape knows."""

import numpy as np
import paddle
from paddle.nn import functional as F

SIZES = (1, 2, 3, 5, 16, 17, 33, 64)

UNARY = [
    lambda x: x * 1.5 - 0.25,
    lambda x: 2 / (x * x + 1),
    lambda x: -x,
    lambda x: x**2,
    lambda x: paddle.pow(x, 3.0),
    lambda x: (x.abs() + 0.5) ** 1.5,
    lambda x: (x.square() + 0.1).sqrt(),
    lambda x: (x.square() + 0.1).rsqrt(),
    lambda x: (x.square() + 0.1).log(),
    lambda x: x.abs().log1p(),
    lambda x: x.clip(-3, 3).exp(),
    lambda x: paddle.expm1(x.clip(max=2)),
    lambda x: x.clip(-0.5, 0.5),
    lambda x: x.sign() + x,
    lambda x: x.clone() + x.detach(),
    lambda x: (x * 3).astype("int64").astype("float32") + x,
    lambda x: paddle.full_like(x, 0.5) * x / x.numel().astype("float32"),
    lambda x: x.masked_fill(x > 0.5, 2.0),
    lambda x: x + F.l1_loss(x, 2 * x + 0.1),
    lambda x: paddle.sort(x, axis=-1) if len(x.shape) < 3 else x,
    paddle.abs,
    paddle.tanh,
    F.relu,
    F.sigmoid,
    F.silu,
    F.elu,
    F.gelu,
    F.leaky_relu,
    F.softplus,
    lambda x: F.softplus(x, beta=2, threshold=1),
]

BINARY = [
    paddle.add,
    paddle.subtract,
    paddle.multiply,
    paddle.maximum,
    paddle.minimum,
    lambda a, b: a / (b.abs() + 0.5),
    lambda a, b: paddle.add_n([a + b, a * b, b - a]),
    lambda a, b: F.smooth_l1_loss(a + 0 * b, b + 0 * a, reduction="none", delta=0.7),
    # With a margin, since rounding decides between a small number and its elu or tanh.
    lambda a, b: paddle.where(a > b + 0.01, a - b, a * b),
    lambda a, b: paddle.where((a >= 0) & (b < 0.3) | ~(a <= b - 0.01), a + b, a * b),
    lambda a, b: (a == b).astype("float32") + (a != b).astype("float32") * a,
    lambda a, b: (
        paddle.logical_or(paddle.logical_and(a > 0, b > 0), paddle.logical_not(a < 1)).astype(
            "float32"
        )
        * a
    ),
]


def along_an_axis(rng, x):
    axis = int(rng.integers(-x.ndim, x.ndim))
    keeps = bool(rng.integers(2))
    size = x.shape[axis]
    start = int(rng.integers(size))
    part = [slice(None)] * x.ndim
    part[axis] = slice(start, int(rng.integers(start + 1, size + 2)))
    one = [slice(None)] * x.ndim
    one[axis] = start
    rows = paddle.assign(rng.integers(size, size=rng.integers(1, 6)))
    order = rng.permutation(x.ndim).tolist()
    first = axis % x.ndim == 0
    choices = [
        lambda: x.sum(axis, keepdim=keeps),
        lambda: x.mean(axis, keepdim=keeps),
        lambda: x.max(axis, keepdim=keeps),
        lambda: x.min(axis, keepdim=keeps),
        lambda: x - x.mean() + x.max(),
        lambda: paddle.logsumexp(x, axis, keepdim=keeps),
        lambda: F.softmax(x, axis),
        lambda: F.log_softmax(x, axis),
        lambda: x + x.argmax(axis, keepdim=True).astype("float32"),
        lambda: F.layer_norm(x, x.shape[-1:], epsilon=1e-3) if x.ndim > 1 else x,
        lambda: x[tuple(part)],
        lambda: x[tuple(one)],
        lambda: x.transpose(order),
        lambda: x.flatten(),
        lambda: x.reshape(x.shape[::-1]),
        lambda: x.unsqueeze(0).squeeze(0),
        lambda: x.expand([2, *x.shape]) if x.ndim < 3 else x,
        lambda: paddle.concat([x, x[tuple(part)] * 2], axis),
        lambda: paddle.stack([x, x * x], axis) if x.ndim < 3 else x,
        lambda: x.unbind(axis)[start],
        lambda: x.split(size, axis)[start],
        lambda: x.split([start, -1], axis)[1] if start else x,
        lambda: paddle.gather(x, rows) if first else paddle.gather(x, rows, axis % x.ndim),
    ]
    return choices[rng.integers(len(choices))]()


class RandomLoss:
    """Parameters, inputs, and a loss of both that a seed decides."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.seed = seed
        rows = int(rng.choice((*SIZES, 300, 600)))
        width, hidden = map(int, rng.choice(SIZES, 2))
        shapes = [(width, hidden), (hidden,), (hidden, width), (width,), (), (2, 1, width)]
        self.weights = [(rng.normal(size=shape) * 0.5).astype("float32") for shape in shapes]
        self.x = rng.normal(size=(rows, width)).astype("float32")
        self.x[rng.random(self.x.shape) < 0.1] = 0  # For kinks and ties.
        self.index = rng.integers(width, size=(rows, 2))
        self.number = float(rng.uniform(0.1, 1))

    def spoil(self):
        """Put NaN or an infinity into the input."""
        rng = np.random.default_rng(self.seed)
        self.x.flat[rng.integers(self.x.size)] = rng.choice([np.nan, np.inf, -np.inf])


def random_loss(seed, weights, x, index, number):
    """Return the scalar, and one of the tensors on the way to it."""
    rng = np.random.default_rng([seed, 1])
    first, first_bias, second, second_bias, scalar, cube = weights
    activation = [F.relu, paddle.tanh, F.elu, lambda x: x][rng.integers(4)]
    hidden = activation(F.linear(x, first, first_bias))
    output = F.linear(hidden, second, second_bias)
    starts = [
        lambda: output,
        lambda: x * scalar.clip(-number, number),
        lambda: paddle.matmul(hidden, first, transpose_y=True),
        lambda: paddle.matmul(hidden, x, transpose_x=True) / len(x),
        lambda: (x * cube) @ first,
        lambda: paddle.index_sample(output, index),
        lambda: F.one_hot(index[:, 0], x.shape[1]) * output,
        lambda: F.layer_norm(output, x.shape[1:], second_bias + 1, second_bias, 1e-3),
        lambda: second_bias * (1 / number - number**2) + paddle.arange(0, x.shape[1], 1, "float32"),
        lambda: paddle.take_along_axis(output, index, 1),
        lambda: F.embedding(index, first),
        lambda: output / (paddle.concat([output, x]).std() + 1),
    ]
    values = [starts[i]() for i in rng.choice(len(starts), 3)]
    for _ in range(rng.integers(1, 9)):
        a, b = (values[i] for i in rng.integers(len(values), size=2))
        kind = rng.integers(3)
        if kind == 0 and a.ndim:
            values.append(along_an_axis(rng, a))
        elif kind == 1:
            values.append(BINARY[rng.integers(len(BINARY))](a, b if fits(a, b) else b.mean()))
        else:
            with paddle.set_grad_enabled(bool(rng.integers(8))):
                values.append(UNARY[rng.integers(len(UNARY))](a))
    terms = [(value * weights_like(rng, value)).mean() for value in values[-3:]]
    return sum(terms) + 0.1 * scalar, values[-1]


def fits(a, b):
    """Paddle's own gradients are wrong for some broadcasts of both sides, so one side must fit."""
    pairs = zip(a.shape[::-1], b.shape[::-1], strict=False)
    return a.ndim >= b.ndim and all(theirs in (1, ours) for ours, theirs in pairs)


def weights_like(rng, value):
    """So that no gradient is zero by symmetry, as that of a softmax's sum is."""
    return paddle.assign(rng.uniform(0.5, 1.5, value.shape[-1:]).astype("float32"))
