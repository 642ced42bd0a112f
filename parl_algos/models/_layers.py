"""What the ready networks share: initial weights, and the choice of path."""

import math

import numpy as np
import paddle


def orthogonal(rng: np.random.Generator, rows: int, columns: int, gain: float) -> np.ndarray:
    """Draw orthogonal rows or columns, whichever are fewer, of length ``gain``."""
    q = rng.standard_normal((max(rows, columns), min(rows, columns)))
    # QR by way of Cholesky. LAPACK's own makes copies that would set a run's peak memory.
    mixing = np.linalg.inv(np.linalg.cholesky(q.T @ q)).T * gain
    for start in range(0, len(q), 256):
        q[start : start + 256] = q[start : start + 256] @ mixing
    return np.ascontiguousarray(q if rows >= columns else q.T, dtype=np.float32)


def linear(
    rng: np.random.Generator, inputs: int, outputs: int, gain: float | None
) -> paddle.nn.Linear:
    """Build a layer that is orthogonal with zero bias or, without a gain, uniform in ±1/√inputs."""
    layer = paddle.nn.Linear(inputs, outputs)
    if gain is None:
        for parameter in (layer.weight, layer.bias):
            draw = rng.uniform(-1, 1, parameter.shape) / math.sqrt(inputs)
            parameter.set_value(draw.astype(np.float32))
    else:
        layer.weight.set_value(orthogonal(rng, inputs, outputs, gain))
    return layer
