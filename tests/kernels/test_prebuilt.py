"""The plain C functions that Windows gets. The library that is built here has them too."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose

from parl_algos.ops.kernels import build, prebuilt
from parl_algos.ops.kernels import native as loading
from tests.tasks import train


@pytest.fixture
def library(native):
    return prebuilt.Prebuilt(build.library_path())


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("ppo", "CartPole-v1", {"steps": 64, "rollout_steps": 8, "batch_size": 16}),
        ("td3", "Pendulum-v1", {"steps": 40, "warmup_steps": 20, "hidden_sizes": 8}),
    ],
)
def test_it_trains_as_the_module_does(
    algo, env, settings, library, monkeypatch, descents, tmp_path
):
    usual = train(algo, env, tmp_path / "usual", **settings)
    monkeypatch.setattr(loading._loader, "native", library)
    found = train(algo, env, tmp_path / "prebuilt", **settings).get_weights()
    for name, expected in usual.get_weights().items():
        assert_allclose(found[name], expected, atol=1e-5)
    assert descents.on_tape > 10
    assert not descents.eager


@pytest.mark.parametrize(
    "unfit",
    [
        lambda: paddle.ones([3, 2]).t(),
        lambda: paddle.ones([2, 3], "float64"),
        lambda: paddle.ones([2, 4]),
        lambda: paddle.ones([0, 3]),
        lambda: np.ones((3, 2), np.float32).T,
        lambda: None,
    ],
)
def test_it_touches_no_array_that_does_not_fit(library, unfit):
    target = paddle.zeros([2, 3])
    with pytest.raises(library.Unfit):
        library.blend([unfit()], [target], 0.25)
    assert not target.numpy().any()
    library.blend([paddle.ones([2, 3])], [target], 0.25)
    assert (target.numpy() == 0.25).all()


def test_it_sees_each_kind_of_change_that_the_module_sees(library, native):
    class Owner:
        size = 1

    class Other(Owner):
        pass

    absent = object()
    changes = {
        "none": lambda table, owner, items: None,
        "entry": lambda table, owner, items: table.update(a=2),
        "new entry": lambda table, owner, items: table.update(b=2),
        "attribute": lambda table, owner, items: setattr(owner, "size", 2),
        "class": lambda table, owner, items: setattr(owner, "__class__", Other),
        "order": lambda table, owner, items: items.reverse(),
        "length": lambda table, owner, items: items.append(3),
    }
    for name, change in changes.items():
        table, owner, items = {"a": 1}, Owner(), [1, 2]
        entries = [table, "a", 1, table, "b", absent]
        watched = entries, [owner, "size", 1, owner, None, Owner], [items, None, (1, 2)], absent
        change(table, owner, items)
        assert library.are_unchanged(*watched) == native.are_unchanged(*watched) == (name == "none")
