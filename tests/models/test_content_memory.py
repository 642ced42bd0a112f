import math
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_equal

from parl_algos._base.state_files import load_state, save_state
from parl_algos.errors import InputError
from parl_algos.models import ContentMemory

LN3 = math.log(3)  # softmax([ln 3, 0]) is [0.75, 0.25].


def filled(**options):
    """Slots [2, 0] and [0, 4], with usage [0.5, 1]."""
    memory = ContentMemory(2, 2, **options)
    memory.write([[2.0, 0.0]])
    memory.write([[0.0, 4.0]])
    return memory


def leaf(values):
    return paddle.to_tensor(values, stop_gradient=False)


def close(tensor, expected):
    assert list(tensor.shape) == list(np.shape(expected))
    assert_allclose(tensor.numpy(), expected, atol=1e-5)


def test_an_empty_memory_reads_zeros_with_even_attention():
    memory = ContentMemory(2, 4)
    assert memory.usage is None
    close(memory.read(np.ones((3, 2))), np.zeros((3, 2)))
    close(memory.usage, np.full((3, 4), 0.25))


def test_a_cosine_read_ignores_length_and_adds_its_attention_to_usage():
    memory = filled(scale=LN3)
    close(memory.usage, [[0.5, 1]])
    close(memory.read([[7.0, 0.0]]), [[1.5, 1]])
    close(memory.usage, [[1.25, 1.25]])


def test_the_default_scales():
    close(filled().read([[1.0, 0.0]]), [[1.986614, 0.026771]])  # sigmoid(5) is 0.993307.
    close(filled(normalize=False).read([[LN3 / math.sqrt(2), 0.0]]), [[1.5, 1]])


def test_several_keys_each_with_its_scale():
    memory = filled()
    keys = [[[1.0, 0.0], [0.0, 1.0], [1.0, 0.0]]]
    close(memory.read(keys, paddle.to_tensor([[LN3, LN3, 0]])), [[[1.5, 1], [0.5, 3], [1, 2]]])
    close(memory.usage, [[2, 2.5]])
    close(memory.read([[1.0, 0.0]], scale=LN3), [[1.5, 1]])
    close(memory.read([[1.0, 0.0]], scale=[-LN3]), [[0.5, 3]])


def test_writes_fill_the_slots_in_order_and_then_replace_the_oldest():
    memory = ContentMemory(1, 3)
    for value in (1.0, 2.0, 3.0, 4.0):
        memory.write([[value]])
    close(memory.slots, [[[4], [2], [3]]])
    close(memory.usage, [[1, 4 / 9, 2 / 3]])


def test_each_row_replaces_its_own_least_used_slot():
    memory = ContentMemory(2, 2, scale=100, usage_decay=0.9)
    memory.write([[1, 0], [1, 0]])
    memory.write([[0, 1], [0, 1]])
    memory.read([[1, 0], [0, 1]])
    close(memory.usage, [[1.9, 1], [0.9, 2]])
    memory.write([[5, 5], [6, 6]])
    close(memory.slots, [[[1, 0], [5, 5]], [[6, 6], [0, 1]]])
    close(memory.usage, [[1.71, 1], [1, 1.8]])


@pytest.mark.parametrize("snapshot_only", [False, True])
def test_gradients_of_a_dot_product_read(snapshot_only):
    # The read is 2a + 4(1 - a), with a = sigmoid(scale * key * (2 - 4)) = 0.75, a(1 - a) = 3/16.
    memory = ContentMemory(1, 2, normalize=False, snapshot_only=snapshot_only)
    first, second, key, scale = leaf([[2.0]]), leaf([[4.0]]), leaf([[-LN3 / 2]]), leaf([1.0])
    memory.write(first)
    memory.write(second)
    read = memory.read(key, scale)
    close(read, [[2.5]])
    assert memory.usage.stop_gradient == snapshot_only
    read.sum().backward()
    close(key.grad, [[0.75]])
    close(scale.grad, [-0.375 * LN3])
    if snapshot_only:
        assert first.grad is None and second.grad is None
    else:
        close(first.grad, [[0.75 + 0.1875 * LN3]])
        close(second.grad, [[0.25 - 0.1875 * LN3]])


def test_gradients_of_a_cosine_read_and_of_usage():
    # Turning the key toward the second slot moves 3/16 * ln 3 / |key| of attention to it.
    memory, key = filled(scale=LN3), leaf([[2.0, 0.0]])
    read = memory.read(key)
    close(paddle.grad(read.sum(), key, retain_graph=True)[0], [[0, 0.1875 * LN3]])
    close(paddle.grad(memory.usage[0, 1], key)[0], [[0, 0.09375 * LN3]])


def test_a_replaced_content_gets_no_gradient():
    memory, old, new = ContentMemory(1, 1), leaf([[2.0]]), leaf([[3.0]])
    memory.write(old)
    memory.write(new)
    memory.read([[1.0]]).sum().backward()
    close(old.grad, [[0]])
    close(new.grad, [[1]])


def test_zero_vectors_have_no_similarity_and_finite_gradients():
    memory, content, key = ContentMemory(2, 2), leaf([[2.0, 0.0]]), leaf([[0.0, 0.0]])
    memory.write(content)
    read = memory.read(key)
    read.sum().backward()
    close(read, [[1, 0]])
    close(key.grad, [[0, 0]])
    close(content.grad, [[0.5, 0.5]])


def test_reset_forgets_the_contents_and_the_batch_size():
    memory = filled()
    memory.reset()
    close(memory.read(np.ones((3, 2))), np.zeros((3, 2)))


def test_state_survives_a_file(tmp_path):
    other = ContentMemory(2, 2, scale=LN3)
    save_state(tmp_path / "state", filled().state_dict(), kind="test", version=1)
    other.load_state_dict(load_state(tmp_path / "state", kind="test", version=1))
    close(other.read([[1.0, 0.0]]), [[1.5, 1]])
    close(other.usage, [[1.25, 1.25]])
    other.load_state_dict(ContentMemory(2, 2).state_dict())
    assert other.usage is None


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("write", [np.ones((1, 3))], "content must have shape [1, 2], got [1, 3]"),
        ("write", [np.ones((1, 1, 2))], "shape [1, 2], got [1, 1, 2]"),
        ("write", [np.ones((4, 2))], "shape [1, 2], got [4, 2]; call reset()"),
        ("read", [np.ones(2)], "keys must have shape [1, 2] or [1, K, 2], got [2]"),
        ("read", [np.ones((4, 3, 2))], "got [4, 3, 2]; call reset()"),
        ("read", [np.ones((1, 3, 2)), np.ones(3)], "have shape [1, 3], got [3]"),
        ("load_state_dict", [{"slots": np.ones((1, 3, 2)), "usage": np.ones((1, 3))}], "[1, 3, 2]"),
    ],
)
def test_bad_input_names_both_shapes_and_changes_nothing(method, arguments, message):
    memory = filled()
    with pytest.raises(InputError, match=re.escape(message)):
        getattr(memory, method)(*arguments)
    assert_equal(memory.state_dict(), filled().state_dict())


def test_a_refused_first_use_does_not_fix_the_batch_size():
    memory = ContentMemory(2, 2)
    with pytest.raises(InputError, match="scale"):
        memory.read(np.ones((3, 2)), scale=[1.0])
    assert memory.usage is None


@pytest.mark.parametrize("bad", [{"dim": 0}, {"size": 1.5}, {"usage_decay": 2}, {"scale": np.nan}])
def test_bad_settings(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        ContentMemory(**{"dim": 2, "size": 2, **bad})


def test_the_example_learns_to_recall(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", "--updates", "50"])
    example = Path(__file__).parents[2] / "examples" / "content_memory_recall.py"
    runpy.run_path(str(example), run_name="__main__")
    first, *_, last = map(float, re.findall(r"accuracy ([\d.]+)%", capsys.readouterr().out))
    assert first < 40 and last > 90
