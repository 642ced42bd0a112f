"""Count what a run asks of its device: Paddle's operations, uploads, and reads that block."""

import collections
import contextlib
from unittest import mock

import paddle
from paddle.base import core

from parl_algos.run import Callback

# Every other way of reading a tensor, such as float() or tolist(), goes through one of these.
READS = ("numpy", "_getitem_from_offset", "cpu")


@contextlib.contextmanager
def counted():
    """Yield two counters, which are filled by the block's end: of operations, and of reads."""
    operations, reads = collections.Counter(), collections.Counter()

    def counting(name):
        original = getattr(paddle.Tensor, name)

        def read(tensor, *arguments, **keywords):
            reads[name] += not tensor.place.is_cpu_place()
            return original(tensor, *arguments, **keywords)

        return mock.patch.object(paddle.Tensor, name, read)

    with contextlib.ExitStack() as stack:
        for name in READS:
            stack.enter_context(counting(name))
        stack.callback(paddle.set_flags, {"FLAGS_low_precision_op_list": 0})
        paddle.set_flags({"FLAGS_low_precision_op_list": 1})
        core.clear_low_precision_op_list()
        yield operations, reads
        for name, by_dtype in core.get_low_precision_op_list().items():
            operations[name] = sum(map(int, by_dtype.split(",")))


class CountUpdates(Callback):
    """Counts ``updates`` updates with their acting, after ``skipped`` others, and stops the run."""

    def __init__(self, skipped, updates):
        self._start, self._end, self._seen = skipped, skipped + updates, 0
        self._stack = contextlib.ExitStack()

    def on_update(self, run):
        self._seen += 1
        if self._seen == self._start:
            self.operations, self.reads = self._stack.enter_context(counted())
        elif self._seen == self._end:
            self._stack.close()
            run.stop()
