"""Each C++ operator against its plain form. ``make sanitize`` runs this under AddressSanitizer."""

import itertools

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from parl_algos.ops.kernels import updates
from parl_algos.ops.kernels.native import PLAIN_FORMS
from tests.kernels.cases import CASES, WIDTHS, normal

INSTRUCTION_SETS = ("portable", "avx2", "avx512")
each_operator = pytest.mark.parametrize("name", CASES)


def set_ups(native):
    """Switch to each instruction set that this CPU has, on one thread and on several."""
    for instruction_set, threads in itertools.product(INSTRUCTION_SETS, (1, 2, 3)):
        if native.use_instruction_set(instruction_set):
            native.set_thread_count(threads)
            yield instruction_set


def close(actual, expected, tolerance=2e-5):
    assert actual.shape == expected.shape
    assert_allclose(actual, expected, rtol=0, atol=tolerance * max(1, np.abs(expected).max()))


def tensors_of(arrays, wanted=(), floats="float32"):
    arrays = [array.astype(floats) if array.dtype == "float32" else array for array in arrays]
    return [paddle.to_tensor(x, stop_gradient=i not in wanted) for i, x in enumerate(arrays)]


def weighted_sum(tensors, seed):
    rng = np.random.default_rng(seed)
    return sum((x * paddle.to_tensor(normal(rng, *x.shape), x.dtype)).sum() for x in tensors)


def some_of(rng, items):
    return [item for item in items if rng.random() < 0.7] or items[:1]


def results(function, case, wanted, used_outputs, floats):
    """Return the outputs, and then each input's gradient or None."""
    tensors = tensors_of(case.arrays, wanted, floats)
    outputs = function(tensors, case.settings)
    loss = weighted_sum(outputs[used_outputs], seed=0)
    if not loss.stop_gradient:
        loss.backward()
    gradients = [None if x.grad is None else x.grad.numpy() for x in tensors]
    return [*(output.numpy() for output in outputs), *gradients]


def test_every_operator_has_cases():
    assert {operator.name for operator, _ in CASES.values()} == set(PLAIN_FORMS)


@each_operator
def test_outputs_and_gradients_are_the_plain_forms_and_threads_change_no_bit(name, native):
    operator, draw = CASES[name]
    for seed in range(6 if name.startswith("large") else 25):
        rng = np.random.default_rng(seed)
        case = draw(rng)
        wanted = some_of(rng, case.differentiable) if seed % 5 else []
        used_outputs = (slice(None), slice(1), slice(-1, None))[seed % 3]
        expected = results(operator.plain, case, wanted, used_outputs, "float64")

        on_one_thread = {}
        for instruction_set in set_ups(native):
            found = results(operator.try_native, case, wanted, used_outputs, "float32")
            first = on_one_thread.setdefault(instruction_set, found)
            for ours, theirs, earlier in zip(found, expected, first, strict=True):
                assert (ours is None) == (theirs is None), seed
                if ours is not None:
                    close(ours, theirs)
                    assert_array_equal(ours, earlier)
        assert "portable" in on_one_thread


def second_derivatives(function, case, floats):
    tensors = tensors_of(case.arrays, case.differentiable, floats)
    leaves = [tensors[i] for i in case.differentiable]
    squares = [output * output for output in function(tensors, case.settings)]
    gradients = paddle.grad(weighted_sum(squares, seed=0), leaves, create_graph=True)
    weighted_sum(gradients, seed=1).backward()
    return [np.zeros(x.shape) if x.grad is None else x.grad.numpy() for x in leaves]


@each_operator
def test_second_derivatives_are_the_plain_forms(name, native):
    operator, draw = CASES[name]
    for seed in range(3):
        case = draw(np.random.default_rng(seed))
        expected = second_derivatives(operator.plain, case, "float64")
        found = second_derivatives(operator.try_native, case, "float32")
        for ours, theirs in zip(found, expected, strict=True):
            close(ours, theirs, 1e-4)


@each_operator
def test_a_gradient_that_the_cpp_lacks_is_left_to_the_plain_form(name, native):
    operator, draw = CASES[name]
    for seed in range(4):
        case = draw(np.random.default_rng(seed))
        for index, array in enumerate(case.arrays):
            if array.dtype == "float32":
                outputs = operator.try_native(tensors_of(case.arrays, [index]), case.settings)
                assert (outputs is not None) == (index in case.differentiable)


@each_operator
def test_views_are_read_as_their_values(name, native):
    operator, draw = CASES[name]
    case = draw(np.random.default_rng(1))
    expected = operator.try_native(tensors_of(case.arrays), case.settings)
    doubled = tensors_of([np.repeat(array, 2, axis=-1) for array in case.arrays])
    padded = tensors_of([np.concatenate([array[:1], array]) for array in case.arrays])
    for views in ([x[..., 1::2] for x in doubled], [x[1:] for x in padded]):
        for ours, theirs in zip(operator.try_native(views, case.settings), expected, strict=True):
            assert_array_equal(ours.numpy(), theirs.numpy())


@each_operator
def test_nan_reaches_the_output(name, native):
    operator, draw = CASES[name]
    for seed in range(4):
        case = draw(np.random.default_rng(seed))
        last_floats = [array for array in case.arrays if array.dtype == "float32"][-1]
        last_floats[...] = np.nan
        for _ in set_ups(native):
            outputs = operator.try_native(tensors_of(case.arrays), case.settings)
            assert any(np.isnan(output.numpy()).all() for output in outputs)


def unreadable_forms_of(array):
    with paddle.LazyGuard():
        without_memory = paddle.nn.Linear(2, 2).weight
    return [
        *(
            paddle.to_tensor(array.astype(dtype))
            for dtype in ("float64", "float16", "int32", "bool")
        ),
        paddle.to_tensor(array[:0]),
        paddle.to_tensor(array.astype("float32")).to_sparse_coo(1),
        without_memory,
        array,
        None,
    ]


@each_operator
def test_a_tensor_of_another_dtype_or_without_dense_memory_is_refused(name, native):
    operator, draw = CASES[name]
    case = draw(np.random.default_rng(0))
    for index, array in enumerate(case.arrays):
        forms = unreadable_forms_of(array)
        if array.ndim != 4 or index > 0:  # Only images may be bytes.
            forms.append(paddle.to_tensor(array.astype("uint8")))
        for form in forms:
            tensors = tensors_of(case.arrays)
            tensors[index] = form
            with pytest.raises(native.Unfit):
                native.evaluate(operator.name, tensors, case.settings, True)


def other_shapes_of(array):
    yield from (array[None], array[..., None], array.ravel(), array.ravel()[0])
    for axis in range(array.ndim):
        yield np.delete(array, 0, axis)
        yield np.concatenate([array, array], axis)


@each_operator
def test_any_other_shape_or_setting_is_refused_or_gives_the_plain_result(name, native):
    operator, draw = CASES[name]
    refusals = 0
    for seed in range(1 if name.startswith("large") else 3):
        arrays, settings, _ = draw(np.random.default_rng(seed))
        calls = [
            (arrays[:-1], settings),
            ([*arrays, arrays[-1]], settings),
            (arrays, [*settings, 1]),
        ]
        for i, array in enumerate(arrays):
            for other in other_shapes_of(array):
                calls.append(([*arrays[:i], np.asarray(other), *arrays[i + 1 :]], settings))
        for i, setting in enumerate(settings):
            for other in (-1, setting + 1, setting + 0.5, 1e9, np.nan) * isinstance(setting, int):
                calls.append((arrays, [*settings[:i], other, *settings[i + 1 :]]))

        for changed, numbers in calls:
            try:
                outputs = native.evaluate(operator.name, tensors_of(changed), numbers, False)
            except native.Unfit:
                refusals += 1
                continue
            expected = operator.plain(tensors_of(changed, floats="float64"), numbers)
            for ours, theirs in zip(outputs, expected, strict=True):
                close(ours.numpy(), theirs.numpy())
    assert refusals


def test_tanh_is_exact_to_rounding_from_tiny_to_huge(native):
    x = np.geomspace(1e-20, 1e20, 4001, dtype="float32")
    x = np.concatenate([x, -x, np.linspace(-11, 11, 4001, dtype="float32")])[:, None]
    tensors = [paddle.to_tensor(x), paddle.ones([1, 1]), paddle.zeros([1])]
    for _ in set_ups(native):
        (output,) = native.evaluate("dense_stacks", tensors, [1, 1, 2], False)
        assert_allclose(output.numpy(), np.tanh(x.astype("float64")), rtol=1e-6)


def updated(arrays):
    """Return all that Adam's step, the blend and the norms make of five lists of arrays."""
    parameters, gradients, means, squares, targets = (tensors_of(each) for each in arrays)
    squares = [square * square for square in squares]
    scales = [0.5**i for i in range(len(parameters))]
    updates.adam_step(parameters, gradients, means, squares, scales, 0.1, (0.8, 0.9), 1e-3)
    updates.blend(parameters, targets, 0.3)
    tensors = [*parameters, *gradients, *means, *squares, *targets]
    _, squared_norms = updates.read_with_squared_norms([paddle.ones([])], gradients)
    return [np.array(squared_norms), *(x.numpy() for x in tensors)]


@pytest.mark.parametrize("seed", range(4))
def test_updates_in_place_are_the_plain_forms(seed, native, monkeypatch):
    rng = np.random.default_rng(seed)
    shapes = [(), (301, 307), *(rng.choice(WIDTHS, rng.integers(1, 3)) for _ in range(4))]
    arrays = [[normal(rng, *shape) for shape in shapes] for _ in range(5)]
    with monkeypatch.context() as patch:
        patch.setenv("PARL_ALGOS_TUNE", "0")
        expected = updated(arrays)
    monkeypatch.delattr(updates, "paddle")  # The plain forms would now fail.

    on_one_thread = {}
    for instruction_set in set_ups(native):
        found = updated(arrays)
        first = on_one_thread.setdefault(instruction_set, found)
        for ours, theirs, earlier in zip(found, expected, first, strict=True):
            assert_allclose(ours, theirs, rtol=2e-5, atol=2e-6)
            assert_array_equal(ours, earlier)


def test_a_refused_update_changes_nothing(native):
    array = np.ones((3, 4), "float32")
    strided = paddle.ones([4, 3]).T
    for wrong in [*unreadable_forms_of(array), strided, paddle.ones([3, 5]), paddle.ones([12])]:
        for position in range(4):
            lists = [tensors_of([array, array]) for _ in range(4)]
            lists[position][1] = wrong
            with pytest.raises(native.Unfit):
                native.adam_step(*lists, [1, 1], 0.1, 0.9, 0.9, 1e-8)
            assert all((tensors[0].numpy() == 1).all() for tensors in lists)
        target = paddle.zeros([3, 4])
        with pytest.raises(native.Unfit):
            native.blend([paddle.ones([3, 4]), wrong], [target, paddle.zeros([3, 4])], 0.5)
        assert not target.numpy().any()
