"""A thin binding to the oneDNN library that Paddle's x86 wheels carry.

Paddle's own calls convert layouts and look a kernel up every time, and cannot join a bias or an
activation to a product. Here a kernel is built once, and then runs on addresses, without the GIL.
Nothing checks those addresses: each must hold the float32 layout that the kernel was built for.
"""

import ctypes
import functools
import re
import weakref
from collections.abc import Sequence
from typing import Any

from parl_algos._paddle.private_api import empty, native_libraries

# The numbers are those of dnnl_types.h, which are fixed within version 3.
SOURCE, SECOND_SOURCE, RESULT, WEIGHT, BIAS = 1, 2, 17, 33, 41
SOURCE_GRADIENT, RESULT_GRADIENT, WEIGHT_GRADIENT, BIAS_GRADIENT = 129, 145, 161, 169
TRAINING, DIRECT, ADD = 64, 1, 0x1FFF0
ACTIVATIONS = {"relu": 0x20, "tanh": 0x21}
ACTIVATIONS_BY_RESULT = {"relu": 0x100, "tanh": 0x101}
_CPU, _FLOAT32, _ANY_LAYOUT, _IN_ORDER, _OWN_SCRATCH, _SCRATCH = 1, 3, 1, 1, 1, 80
_QUERY_NAME, _QUERY_LAYOUT, _UNIMPLEMENTED = 8, 255, 3


class NoKernelError(Exception):
    """oneDNN has no usable kernel for this operation on this CPU."""


@functools.cache
def library() -> Any:
    """Return the library, or None where Paddle's wheel has none."""
    if not (paths := native_libraries()):
        return None
    found, loader = (ctypes.CDLL(str(paths[name])) for name in ("onednn", "loader"))
    # It links to GNU's OpenMP, but runs on whichever the process or Paddle had loaded before.
    scopes = ctypes.CDLL(None), loader, found
    counters = [getattr(scope, "omp_get_max_threads", None) for scope in scopes]
    found.threads = next(filter(None, counters), int)  # type: ignore[attr-defined]
    found.dnnl_primitive_desc_query_md.restype = ctypes.c_void_p
    found.dnnl_memory_desc_get_size.restype = ctypes.c_size_t
    found.dnnl_memory_set_data_handle.argtypes = [ctypes.c_void_p] * 2
    return found


class _Handle(ctypes.c_void_p):
    """One of oneDNN's objects, which lives as long as this does."""


def _create(kind: str, function: str, *arguments: Any) -> _Handle:
    handle = _Handle()
    status = getattr(library(), f"dnnl_{function}")(ctypes.byref(handle), *arguments)
    if status == _UNIMPLEMENTED:
        raise NoKernelError(function)
    _check(status, function)
    destroy = getattr(library(), f"dnnl_{kind}_destroy")
    weakref.finalize(handle, destroy, ctypes.c_void_p(handle.value)).atexit = False
    return handle


def _check(status: int, function: str) -> None:
    if status:
        raise RuntimeError(f"oneDNN's {function} failed with status {status}")


@functools.cache
def engine() -> _Handle:
    """Return the CPU, as oneDNN names it."""
    return _create("engine", "engine_create", _CPU, ctypes.c_size_t(0))


def sizes(*numbers: int) -> Any:
    """Return oneDNN's array of sizes."""
    return (ctypes.c_int64 * 12)(*numbers)


def layout(shape: Sequence[int], order: Sequence[int] | None = None) -> _Handle:
    """Describe a dense array whose axes lie in ``order``, slowest first; by default as given."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], stride = stride, stride * shape[axis]
    about = len(shape), sizes(*shape), _FLOAT32, sizes(*strides)
    return _create("memory_desc", "memory_desc_create_with_strides", *about)


def free_layout(shape: Sequence[int]) -> _Handle:
    """Describe an array whose layout the kernel may choose."""
    about = len(shape), sizes(*shape), _FLOAT32, _ANY_LAYOUT
    return _create("memory_desc", "memory_desc_create_with_tag", *about)


def describe(operation: str, *arguments: Any, activation: str | None = None) -> _Handle:
    """Call ``dnnl_<operation>_primitive_desc_create``, with all but its last argument given."""
    options = _create("primitive_attr", "primitive_attr_create")
    # The library's own scratch space ties a kernel to the thread that built it.
    library().dnnl_primitive_attr_set_scratchpad_mode(options, _OWN_SCRATCH)
    if activation:
        after, zero = _create("post_ops", "post_ops_create"), ctypes.c_float(0)
        library().dnnl_post_ops_append_eltwise(after, ACTIVATIONS[activation], zero, zero)
        library().dnnl_primitive_attr_set_post_ops(options, after)
    found = _create("primitive_desc", f"{operation}_primitive_desc_create", *arguments, options)
    # Reference kernels are a thousand times slower. And oneDNN's "gemm" points the stack into the
    # heap while it runs, so that any signal, Ctrl-C included, corrupts memory.
    if re.search(r"^ref|\bgemm", kernel_name(found)):
        raise NoKernelError(operation)
    return found


def kernel_name(description: ctypes.c_void_p) -> str:
    """Return the name of the implementation that oneDNN chose."""
    name = ctypes.c_char_p()
    library().dnnl_primitive_desc_query(description, _QUERY_NAME, 0, ctypes.byref(name))
    return (name.value or b"").decode()


def chosen_layout(description: ctypes.c_void_p, role: int) -> ctypes.c_void_p:
    """Return the layout of one argument. It lives as long as ``description`` does."""
    return ctypes.c_void_p(library().dnnl_primitive_desc_query_md(description, _QUERY_LAYOUT, role))


def floats_in(described: ctypes.c_void_p) -> int:
    """Return the room that a layout takes."""
    return -(-library().dnnl_memory_desc_get_size(described) // 4)


class _Argument(ctypes.Structure):
    _fields_ = (("role", ctypes.c_int), ("memory", ctypes.c_void_p))


class Kernel:
    """A compiled operation, called with an address for each of ``roles``, by one thread at once."""

    def __init__(self, description: ctypes.c_void_p, *roles: int) -> None:
        self._addresses = [0] * len(roles)
        self._scratch = empty([1 + floats_in(chosen_layout(description, _SCRATCH))])
        roles, starts = (*roles, _SCRATCH), [*self._addresses, self._scratch.data_ptr()]
        self._memories = [
            _create("memory", "memory_create", chosen_layout(description, role), engine(), start)
            for role, start in zip(roles, map(ctypes.c_void_p, starts), strict=True)
        ]
        pairs = zip(roles, self._memories, strict=True)
        self._execute = functools.partial(
            library().dnnl_primitive_execute,
            _create("primitive", "primitive_create", description),
            _create("stream", "stream_create", engine(), _IN_ORDER),
            len(roles),
            (_Argument * len(roles))(*(_Argument(role, memory.value) for role, memory in pairs)),
        )
        self._point = library().dnnl_memory_set_data_handle

    def __call__(self, *addresses: int) -> None:
        known = self._addresses
        for i, address in enumerate(addresses):
            if address != known[i]:
                self._point(self._memories[i], address)
                known[i] = address
        if status := self._execute():
            _check(status, "primitive_execute")


def reorder(source: ctypes.c_void_p, result: ctypes.c_void_p) -> Kernel:
    """Return the kernel that copies an array from one layout to another."""
    return Kernel(describe("reorder", source, engine(), result, engine()), SOURCE, RESULT)
