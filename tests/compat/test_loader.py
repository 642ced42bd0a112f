import numpy as np
import paddle
import pytest
from numpy.testing import assert_array_equal

import parl_algos
from parl_algos.algorithms import DDPG
from parl_algos.compat import load_parl
from parl_algos.utils import machine_info
from tests.env.processes import python


def test_it_is_the_real_package_with_its_probe_replaced(parl):
    assert parl.__version__ == "2.2.1" and load_parl() is parl
    assert issubclass(parl.Model, paddle.nn.Layer) and parl.Model is not parl_algos.Model
    for module in (parl.utils, parl.utils.machine_info):
        assert module.get_ip_address is machine_info.get_ip_address


def test_loading_is_silent_and_leaves_the_process_as_it_was(tmp_path):
    code = """
import multiprocessing, os, sys
from parl_algos.compat import load_parl
process = multiprocessing.Process
os.fork = None
load_parl()
import parl
from parl.utils import logger, tensorboard
assert multiprocessing.Process is process and "PARL_BACKEND" not in os.environ
assert tensorboard.get_ip_address.__module__ == "parl_algos.utils.machine_info"
assert "parl.remote.client" not in sys.modules
logger.info("heard")
"""
    done = python("-c", code, cwd=tmp_path, PARL_BACKEND=None)
    assert done.stdout.count("\n") == 1 and "heard" in done.stdout and done.stderr == ""


def test_without_parl_the_error_gives_the_command(monkeypatch):
    from parl_algos.compat import loader

    monkeypatch.setattr(loader, "_forget_parl", lambda: None)
    monkeypatch.setattr(loader.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"pip install --no-deps parl==2\.2\.1"):
        loader._import_parl()


def test_what_parls_agent_saves_of_our_algorithm_our_agent_restores(tmp_path, parl, networks):
    theirs = parl.Agent(DDPG(networks.OneCritic(3, 2)))
    theirs.save(str(tmp_path / "model.ckpt"))
    ours = parl_algos.Agent(DDPG(networks.OneCritic(3, 2)))
    ours.restore(tmp_path / "model.ckpt")
    obs = paddle.to_tensor(np.ones((1, 3), np.float32))
    assert_array_equal(ours.alg.predict(obs).numpy(), theirs.alg.predict(obs).numpy())
