import sys

import paddle
import pytest

from parl_algos.ops.kernels import prebuilt
from parl_algos.ops.kernels.native import Operator, describe_path, native_for

HAS_OPERATORS = sys.platform == "linux" and paddle.__version__.startswith("3.3.")
NEED_ONLY_TAPES = ("test_tape.py", "test_traced_training.py")


@pytest.fixture
def native(request):
    """The compiled module. Where it should build and does not, that is a failure."""
    is_prebuilt_enough = prebuilt.LIBRARY.exists() and request.path.name in NEED_ONLY_TAPES
    if not (HAS_OPERATORS or is_prebuilt_enough):
        pytest.skip("the kernels need Linux and Paddle 3.3")
    module = native_for(paddle.zeros([1]))
    assert module is not None, describe_path()
    threads, instruction_set = module.thread_count(), module.instruction_set()
    yield module
    module.set_thread_count(threads)
    module.use_instruction_set(instruction_set)


@pytest.fixture
def native_calls(native, monkeypatch):
    """The name of each operator whose C++ has run."""
    names, try_native = [], Operator.try_native

    def recorded(self, *arguments):
        outputs = try_native(self, *arguments)
        if outputs is not None:
            names.append(self.name)
        return outputs

    monkeypatch.setattr(Operator, "try_native", recorded)
    return names
