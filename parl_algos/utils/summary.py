"""TensorBoard curves in the folder of ``logger``, which is chosen at first use if none is set."""

import functools
import os
import time
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from parl_algos._base.nest import TensorLike
from parl_algos.errors import InputTypeError
from parl_algos.utils import logger

if TYPE_CHECKING:
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.summary_pb2 import Summary

__all__ = ["add_histogram", "add_scalar", "close", "flush"]

_writers: dict[str, "EventsWriter"] = {}
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _in_visualdl(**ours_by_theirs: str) -> Callable[[_Function], _Function]:
    """Also take VisualDL's keywords: PARL's ``summary`` is that where it is installed."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def call(*args: object, **kwargs: object) -> object:
            for theirs in kwargs.keys() & ours_by_theirs.keys():
                ours = ours_by_theirs[theirs]
                if ours in kwargs:
                    raise InputTypeError(f"{theirs} is another name for {ours}; give only one")
                kwargs[ours] = kwargs.pop(theirs)
            return function(*args, **kwargs)

        return cast(_Function, call)

    return decorate


@_in_visualdl(value="scalar_value", step="global_step")
def add_scalar(
    tag: str,
    scalar_value: TensorLike,
    global_step: int | None = None,
    walltime: float | None = None,
) -> None:
    """Add a point to the curve ``tag``. The value is a number, or an array or tensor of one."""
    from tensorboardX.summary import scalar

    _write(scalar(tag, np.asarray(scalar_value).item()), global_step, walltime)


@_in_visualdl(step="global_step", buckets="bins")
def add_histogram(
    tag: str,
    values: TensorLike,
    global_step: int | None = None,
    bins: ArrayLike = 30,
    walltime: float | None = None,
) -> None:
    """Add the distribution of an array or tensor; ``bins`` is as for ``numpy.histogram``."""
    from tensorboardX.summary import histogram

    _write(histogram(tag, np.asarray(values), bins), global_step, walltime)


def flush() -> None:
    """Do nothing: each value is written as it is added."""


def close() -> None:
    """Close the file. A later value opens a new one beside it."""
    while _writers:
        _writers.popitem()[1].close()


def _write(summary: "Summary", step: int | None, walltime: float | None) -> None:
    # Not tensorboardX's SummaryWriter, whose queue loses its last values if the program is killed.
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event

    folder = logger.get_dir()
    if folder is None:
        folder = logger.auto_set_dir()
        logger.info("To see the curves, run: tensorboard --logdir %s", folder)
    if folder not in _writers:
        close()
        # Without a suffix, a file opened in the same second would replace the one before.
        _writers[folder] = EventsWriter(os.path.join(folder, "events"), f".{uuid.uuid4().hex[:8]}")
    event = Event(summary=summary, step=int(step or 0), wall_time=walltime or time.time())
    _writers[folder].write_event(event)
    _writers[folder].flush()
