"""Let the ready CNN keep what acting computed, for the one pass that learns from the rollout.

That is quicker than a graph for each step, whose backward passes would each write and add up the
large gradient of the dense layer.
"""

import contextlib
from collections.abc import Iterator

import paddle

from parl_algos._kernels.native import native_for
from parl_algos._paddle.device import is_on_device
from parl_algos.models.actor_critic import ActorCritic
from parl_algos.models.atari import NatureCNN


def keeps_own_passes(model: paddle.nn.Layer) -> bool:
    """Say whether this model acts best under :func:`keeping_passes`, and not with a graph.

    The kernels then spare it most of a second forward pass. An accelerator keeps nothing: one pass
    over the whole rollout takes it fewer operations than a backward pass for each step.
    """
    if type(model) is not ActorCritic or not (cnns := _cnns(model)):
        return False
    weight = cnns[0].dense.weight
    return is_on_device(weight) or native_for(weight) is not None


@contextlib.contextmanager
def keeping_passes(model: ActorCritic, is_first: bool) -> Iterator[None]:
    """Run without gradients, and keep the convolutions' outputs for the next pass that has some.

    ``is_first`` begins a rollout, and drops whatever an abandoned one has left.
    """
    cnns = _cnns(model)
    for cnn in cnns:
        if is_first:
            cnn._kept.clear()
        cnn._kept.is_keeping = True
    try:
        with paddle.no_grad():
            yield
    finally:
        for cnn in cnns:
            cnn._kept.is_keeping = False


def _cnns(model: ActorCritic) -> list[NatureCNN]:
    parts = getattr(model.encoder, "parts", ())
    return [part.cnn for part in parts if type(getattr(part, "cnn", None)) is NatureCNN]
