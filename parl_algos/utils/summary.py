"""TensorBoard curves in the folder of ``logger``, which is chosen at first use if none is set."""

import atexit
from typing import Any

import numpy as np

from parl_algos.utils import logger

__all__ = ["add_histogram", "add_scalar", "close", "flush"]

_writer: Any = None


def add_scalar(
    tag: str, scalar_value: Any, global_step: int | None = None, walltime: float | None = None
) -> None:
    """Add a point to the curve ``tag``. The value is a number, or an array or tensor of one."""
    _open().add_scalar(tag, np.asarray(scalar_value).item(), _step(global_step), walltime)


def add_histogram(tag: str, values: Any, global_step: int | None = None, **options: Any) -> None:
    """Add the distribution of an array or tensor. ``options`` go to tensorboardX."""
    _open().add_histogram(tag, np.asarray(values), _step(global_step), **options)


def flush() -> None:
    """Write what is pending. That also happens every few seconds, and at exit."""
    if _writer is not None:
        # tensorboardX's own flush does not wait for the events that are still in its queue.
        events = _writer.file_writer
        events.close()
        events.reopen()


def close() -> None:
    """Write what is pending and close the file. A later call opens a new one."""
    global _writer
    if _writer is not None:
        _writer.close()
        _writer = None


def _open() -> Any:
    global _writer
    folder = logger.get_dir()
    if folder is None:
        folder = logger.auto_set_dir()
        logger.info(
            "Writing curves to %s; to see them, run: tensorboard --logdir %s", folder, folder
        )
    if _writer is None or _writer.logdir != folder:
        from tensorboardX import SummaryWriter

        close()
        _writer = SummaryWriter(folder, flush_secs=5)
        atexit.register(close)
    return _writer


def _step(step: Any) -> int | None:
    return None if step is None else int(step)
