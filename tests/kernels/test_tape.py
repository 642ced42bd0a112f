"""A tape gives the values and the gradients of eager Paddle. ``make sanitize`` runs these too."""

import shlex
import subprocess

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from parl_algos.core import SGD, Loss, pure
from parl_algos.errors import NonFiniteError
from parl_algos.ops.kernels import build
from parl_algos.ops.tape import operations, tapes
from parl_algos.ops.tape.purity import StandIns
from tests.kernels.expressions import RandomLoss, random_loss

SEEDS = 300


class Weights(paddle.nn.Layer):
    def __init__(self, arrays):
        super().__init__()
        self.tensors = [paddle.to_tensor(array, stop_gradient=False) for array in arrays]


@pure
def marked_loss(model, seed, x, index, number):
    value, last = random_loss(seed, model.tensors, x, index, number)
    return Loss(value, last=last)


def plain_loss(*arguments):
    return marked_loss(*arguments)


@pytest.fixture
def unchecked(native, monkeypatch):
    """Tapes that no comparison with Paddle can excuse; and whether each of their runs served."""
    monkeypatch.setattr(tapes, "_agrees", lambda *_, **__: True)
    # These losses read lists of functions, which would make a user's run eagerly.
    monkeypatch.setattr(StandIns, "_watch_globals", lambda *_: None)
    served, step = [], SGD._step_on_tape
    monkeypatch.setattr(SGD, "_step_on_tape", lambda *a: served.append(step(*a)) or served[-1])
    return served


def descend(function, case):
    """Return the loss, the reported tensor, and each gradient or None."""
    model = Weights(case.weights)
    x, index = paddle.to_tensor(case.x), paddle.to_tensor(case.index)
    try:
        report = SGD(model.tensors, 0.0).descend(function, model, case.seed, x, index, case.number)
    except NonFiniteError:
        return None
    gradients = [None if each.grad is None else each.grad.numpy() for each in model.tensors]
    return [report["loss"], np.asarray(report["last"]), *gradients]


def assert_same(ours, theirs, seed):
    assert (ours is None) == (theirs is None), seed
    for position, (mine, its) in enumerate(zip(ours or (), theirs or (), strict=True)):
        assert (mine is None) == (its is None), (seed, position)
        if its is not None:
            size = np.abs(its[np.isfinite(its)] if np.ndim(its) else its).max(initial=1)
            assert_allclose(mine, its, rtol=1e-3, atol=1e-4 * size, err_msg=f"{seed, position}")


def test_random_losses_have_the_values_and_gradients_of_paddle(unchecked, monkeypatch, caplog):
    used = set()
    translate = operations.Translation._translate
    monkeypatch.setattr(
        operations.Translation,
        "_translate",
        lambda self, recorded: used.add(recorded.name) or translate(self, recorded),
    )
    caplog.set_level("INFO", tapes.__name__)
    for seed in range(SEEDS):
        case = RandomLoss(seed)
        assert_same(descend(marked_loss, case), descend(plain_loss, case), seed)
    assert not [line for line in caplog.messages if "marked_loss" in line]
    assert unchecked == [True] * SEEDS
    assert used == set(operations.TABLE)


def test_nan_and_infinities_give_what_paddle_gives(unchecked):
    for seed in range(SEEDS):
        case = RandomLoss(seed)
        case.spoil()
        assert_same(descend(marked_loss, case), descend(plain_loss, case), seed)
    assert 0 < sum(unchecked) < len(unchecked) == SEEDS


@pytest.mark.parametrize("instruction_set", ["avx512", "avx2", "portable"])
def test_no_bit_depends_on_the_threads(unchecked, native, instruction_set):
    if not native.use_instruction_set(instruction_set):
        pytest.skip(f"this CPU lacks {instruction_set}")
    large = [case for case in map(RandomLoss, range(SEEDS)) if case.x.size > 5000]
    assert len(large) > 10
    for case in large[:12]:
        native.set_thread_count(1)
        alone = descend(marked_loss, case)
        assert_same(alone, descend(plain_loss, case), case.seed)
        for threads in (2, 7):
            native.set_thread_count(threads)
            for mine, its in zip(descend(marked_loss, case), alone, strict=True):
                assert_array_equal(mine, its)


@pure
def exponentials(x):
    return x.exp(), paddle.expm1(x)


@pytest.mark.parametrize("instruction_set", ["avx512", "avx2", "portable"])
def test_exponentials_are_right_over_their_whole_range(unchecked, native, instruction_set):
    if not native.use_instruction_set(instruction_set):
        pytest.skip(f"this CPU lacks {instruction_set}")
    x = np.r_[np.linspace(-110, 40, 3001), np.geomspace(1e-20, 1, 99), -np.inf].astype("float32")
    exp, expm1 = tapes.Tapes(1).evaluate(native, exponentials, (x,), paddle.no_grad)
    assert_allclose(exp, np.exp(x.astype(float)), rtol=3e-7, atol=2e-45)
    assert_allclose(expm1, np.expm1(x.astype(float)), rtol=6e-7)


def view(slot, shape, strides=(0, 0, 1), offset=0):
    return slot, offset, shape, strides


@pytest.mark.parametrize(
    "name, views, message",
    [
        ("copy", [view(1, (1, 1, 4)), view(0, (1, 1, 4), offset=1)], "leaves its array"),
        ("copy", [view(1, (1, 1, 4)), view(-1, (1, 1, 4))], "leaves its array"),
        ("copy", [view(1, (1, 1, 4)), view(2, (1, 1, 4))], "no such slot"),
        ("copy", [view(0, (1, 1, 4)), view(1, (1, 1, 4))], "write to an input"),
        ("copy", [view(1, (1, 1, 4)), view(0, (1, 1, 3))], "differ in shape"),
        ("add", [view(1, (1, 1, 4)), view(0, (1, 1, 4))], "unknown step"),
        ("cosine", [view(1, (1, 1, 4)), view(0, (1, 1, 4))], "unknown step"),
        ("product", [view(1, (1, 1, 4)), view(0, (1, 1, 4)), view(0, (1, 1, 4))], "do not fit"),
    ],
)
def test_a_step_that_would_leave_its_arrays_is_refused(native, name, views, message):
    with pytest.raises(native.Unfit, match=message):
        native.Tape([[[(name, views, 0)]]], [("float32", (4,))] * 2, 1, [], 2)


def test_arrays_of_another_shape_or_dtype_are_refused(native):
    step = "copy", [view(1, (1, 1, 4)), view(0, (1, 1, 4))], 0
    tape = native.Tape([[[step]]], [("float32", (4,))] * 2, 1, [], 0)
    result = np.zeros(4, "float32")
    for wrong in (np.ones(3, "float32"), np.ones(4), np.ones(8, "float32")[::2], None):
        with pytest.raises(native.Unfit):
            tape.run([wrong, result])
    assert not result.any()
    assert tape.run([np.ones(4, "float32"), result])
    assert result.all()


@pytest.mark.slow
def test_the_tape_builds_and_links_without_paddle_or_python(native, tmp_path):
    sources = ["tape.cc", "updates.cc", "threads.cc", "simd/routines.cc"]
    (tmp_path / "choice.cc").write_text(
        '#include "simd.h"\n'
        "namespace parl {\n"
        "extern const Routines portable_routines;\n"
        "const Routines& simd() { return portable_routines; }\n"
        "}"
    )
    flags = shlex.split("-std=c++17 -shared -fPIC -pthread -Wl,--no-undefined -o tape.so choice.cc")
    command = [*build.find_compiler(), *flags, f"-I{build.SOURCES}"]
    subprocess.run(
        [*command, *(build.SOURCES / name for name in sources)], cwd=tmp_path, check=True
    )
    assert (tmp_path / "tape.so").exists()
