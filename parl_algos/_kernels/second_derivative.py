"""Second derivatives of the C++ operators, by autograd on their plain forms."""

from collections.abc import Callable, Sequence
from typing import NoReturn, TypeAlias

import paddle
from paddle import Tensor

from parl_algos._paddle.private_api import backward_with_graph

PlainForm: TypeAlias = Callable[[list[Tensor], Sequence[float]], list[Tensor]]
PLAIN_FORMS: dict[str, PlainForm] = {}


def differentiate_backward_pass(
    name: str,
    inputs: list[Tensor],
    settings: Sequence[float],
    wanted: Sequence[int],
    output_gradients: list[Tensor | None],
    directions: list[Tensor | None],
) -> list[Tensor | None]:
    """Return the gradients of an operator's backward pass.

    That pass maps ``inputs`` and ``output_gradients`` to a gradient for each input, and
    ``directions`` are the gradients of those. The result has a gradient for each of ``inputs``
    and then of ``output_gradients``.

    Paddle calls this in the middle of a backward pass. ``paddle.grad`` keeps its state in one
    global object, and cannot be nested, so this works on copies that are leaves of a new graph.
    """
    with paddle.set_grad_enabled(True):
        leaves = [_leaf(tensor, bool(wants)) for tensor, wants in zip(inputs, wanted, strict=True)]
        seeds = [None if tensor is None else _leaf(tensor, True) for tensor in output_gradients]
        outputs = PLAIN_FORMS[name](leaves, settings)
        input_gradients = _gradients(outputs, seeds, leaves, keeps_graph=True)
        found = _gradients(input_gradients, directions, [*leaves, *seeds], keeps_graph=False)

        sources = [*inputs, *output_gradients, *directions]
        in_graph = [tensor for tensor in sources if tensor is not None and not tensor.stop_gradient]
        needed = [*wanted, *(seed is not None for seed in seeds)]
        results: list[Tensor | None] = []
        for gradient, source, is_needed in zip(found, sources, needed, strict=False):
            if not is_needed:
                results.append(None)
                continue
            gradient = paddle.zeros_like(source) if gradient is None else gradient.detach()
            results.append(_refusing_gradients(gradient, in_graph))
        return results


def _leaf(tensor: Tensor, needs_gradient: bool) -> Tensor:
    leaf = tensor.detach()
    leaf.stop_gradient = not needs_gradient
    return leaf


def _gradients(
    outputs: Sequence[Tensor | None],
    seeds: Sequence[Tensor | None],
    leaves: Sequence[Tensor | None],
    keeps_graph: bool,
) -> list[Tensor | None]:
    """Do what ``paddle.grad`` does, with None for whatever is missing or unused."""
    found: dict[int, Tensor] = {}

    def recorder(index: int) -> Callable[[Tensor], None]:
        return lambda gradient: found.__setitem__(index, gradient)

    hooks = [
        leaf.register_hook(recorder(index))
        for index, leaf in enumerate(leaves)
        if leaf is not None and not leaf.stop_gradient
    ]
    terms = [
        (output, seed)
        for output, seed in zip(outputs, seeds, strict=False)
        if output is not None and seed is not None and not output.stop_gradient
    ]
    if terms:
        backward_with_graph([term[0] for term in terms], [term[1] for term in terms], keeps_graph)
    for hook in hooks:
        hook.remove()
    return [found.get(index) for index in range(len(leaves))]


def _refusing_gradients(result: Tensor, sources: list[Tensor]) -> Tensor:
    """Tie ``result`` to what it came from, so that a third derivative is an error, and not zero."""
    if not sources:
        return result
    tied = result + paddle.add_n([source.flatten()[:0].sum() for source in sources])
    tied.register_hook(_refuse)
    return tied


def _refuse(_: Tensor) -> NoReturn:
    raise RuntimeError(
        "the CPU kernels have first and second derivatives only; for more, set PARL_ALGOS_TUNE=0"
    )
