import numpy as np
import paddle
import pytest
from numpy.testing import assert_equal

from parl_algos.errors import InputError, InputTypeError
from parl_algos.ops import scatter_rows


def test_rows_are_replaced_in_a_copy():
    target = paddle.to_tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    result = scatter_rows(target, [2, 0], [[7, 8], [9, 10]])
    assert result.tolist() == [[9, 10], [3, 4], [7, 8]]
    assert target.tolist() == [[1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64", "uint8", "bool"])
@pytest.mark.parametrize("trailing", [(), (1,), (2, 3, 2)])
def test_any_trailing_shape_and_dtype_is_as_in_numpy(trailing, dtype):
    rng = np.random.default_rng(0)
    target, updates = ((rng.random((n, *trailing)) * 3).astype(dtype) for n in (5, 3))
    result = scatter_rows(target, np.array([4, 0, 2], np.uint32), updates).numpy()
    target[[4, 0, 2]] = updates
    np.testing.assert_array_equal(result, target, strict=True)


def test_the_last_of_repeated_indices_wins_and_alone_gets_the_gradient():
    target = paddle.to_tensor([1.0, 2.0, 3.0], stop_gradient=False)
    updates = paddle.to_tensor([7.0, 8.0], stop_gradient=False)
    result = scatter_rows(target, paddle.to_tensor([1, 1]), updates)
    (result * paddle.to_tensor([10.0, 20.0, 30.0])).sum().backward()
    assert result.tolist() == [1, 8, 3]
    assert (target.grad.tolist(), updates.grad.tolist()) == ([10, 0, 30], [0, 20])


def test_no_indices_give_a_copy():
    target = paddle.ones([2, 2])
    result = scatter_rows(target, [], [])
    result[0] = 5.0
    assert_equal(target.numpy(), 1)
    assert result.tolist() == [[5, 5], [1, 1]]


@pytest.mark.parametrize(
    ("target", "indices", "updates", "error", "message"),
    [
        ([[1.0], [2.0]], [2], [[0.0]], InputError, r"from 0 to 1 .* shape \[2, 1\], got 2"),
        ([[1.0], [2.0]], [-1], [[0.0]], InputError, "got -1"),
        ([[1.0], [2.0]], [0], [0.0], InputError, r"shape \[1, 1\], got \[1\]"),
        ([1.0, 2.0], [], [0.0], InputError, r"shape \[0\], got \[1\]"),
        ([1.0, 2.0], [[0]], [0.0], InputError, r"indices \[K\], got \[2\] and \[1, 1\]"),
        ([1.0, 2.0], [0.5], [0.0], InputTypeError, "indices must be integers"),
        ([1.0, 2.0], [True, False], [0.0, 0.0], InputTypeError, "indices must be integers"),
        ([1, 2], [0], [0.5], InputTypeError, "make the target float"),
    ],
)
def test_bad_input(target, indices, updates, error, message):
    with pytest.raises(error, match=message):
        scatter_rows(target, indices, updates)
