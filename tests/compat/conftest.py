import importlib

import pytest

from parl_algos.compat import load_parl


@pytest.fixture(scope="session")
def parl():
    return load_parl()


@pytest.fixture(scope="session")
def networks(parl):
    """The networks of the test programs, as subclasses of the real ``parl.Model``."""
    module = importlib.import_module("tests.compat.programs.networks")
    assert module.Softmax.__base__.__module__ == "parl.core.paddle.model"
    return module
