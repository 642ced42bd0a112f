"""What is refused, or prepared, before Ray starts."""

import importlib
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from parl_algos import connect, remote_class, train
from parl_algos.cli import main
from parl_algos.cluster import ReplayClient, ReplayServer
from parl_algos.cluster.session import gather, named_files
from parl_algos.errors import InputError, InputTypeError, MissingPackageError
from parl_algos.memory import ReplayMemory


@pytest.fixture(autouse=True)
def without_ray(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        yield


def test_without_ray_the_flag_gives_the_remedy(capsys):
    assert main(["train", "a2c", "CartPole-v1", "--cluster", "local", "--collectors", "2"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith('pip install ".[ray]"')
    assert not Path("runs").exists()


def test_a_release_whose_probes_are_unknown_is_not_started(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(__version__="2.62.0"))
    with pytest.raises(MissingPackageError, match=r"needs Ray 2\.61.*got 2\.62\.0"):
        connect("local")


@pytest.mark.parametrize(
    "address", ["auto", "ray://localhost:1", "localhost", "localhost:70000", 1]
)
def test_a_malformed_address_is_refused(address):
    with pytest.raises(InputError, match="must be 'local' or a head's host:port"):
        connect(address)


def test_a_cluster_needs_collectors():
    with pytest.raises(InputError, match="add collectors=2"):
        train("a2c", "CartPole-v1", cluster="local")


@pytest.mark.slow
def test_an_address_in_a_file_must_be_named_again():
    settings = {"run_dir": "run", "progress": False, "eval_every": 0, "collectors": 1}
    train("a2c", "CartPole-v1", steps=40, **settings)
    config = Path("run/config.json")
    config.write_text(json.dumps({**json.loads(config.read_text()), "cluster": "localhost:6379"}))
    for source in ({"resume": True, "run_dir": "run"}, {"config": config}):
        with pytest.raises(InputError, match="Name it again: cluster='localhost:6379'"):
            train("a2c", "CartPole-v1", steps=80, **source)
    train("a2c", "CartPole-v1", steps=80, resume=True, cluster="none", **settings)
    assert json.loads(config.read_text())["cluster"] is None


@pytest.mark.parametrize(
    "make",
    [remote_class(dict), lambda: ReplayClient("rows"), lambda: ReplayServer("rows", 9, 1, 1)],
)
def test_nothing_remote_is_made_before_connect(make):
    with pytest.raises(InputError, match="first call connect"):
        make()


def test_remote_class_checks_its_arguments_and_can_be_subclassed():
    with pytest.raises(InputTypeError, match="takes a class"):
        remote_class(len)
    with pytest.raises(InputError, match="max_memory must be above 0"):
        remote_class(max_memory=0)

    class Child(remote_class(dict)):
        pass

    assert Child(a=1) == {"a": 1}


def test_the_client_has_every_method_of_the_memory():
    public = {name for name in vars(ReplayMemory) if not name.startswith("_")}
    assert public - {"extras"} <= set(vars(ReplayClient))


def test_own_code_and_named_files_are_shipped(tmp_path, monkeypatch):
    wanted = ["task.py", "own_sim/__init__.py", "own_sim/deep/part.py", "maps/a/b.txt", "c.json"]
    for name in [*wanted, "unused/__init__.py", "json/notes.py", "secret.txt"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"# {name}")
    spec = importlib.util.spec_from_file_location("own_sim", tmp_path / "own_sim/__init__.py")
    monkeypatch.setitem(sys.modules, "own_sim", importlib.util.module_from_spec(spec))
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace())
    target = tmp_path / "target"
    assert gather(named_files(["maps", "*.json"]), target)
    shipped = {str(f.relative_to(target)): f.read_text() for f in target.rglob("*.*")}
    assert shipped == {name: f"# {name}" for name in wanted}
    for pattern in ("absent.txt", ".."):
        with pytest.raises(InputError, match="must name files under the working folder"):
            named_files([pattern])
    with pytest.raises(InputTypeError, match="must be a list"):
        named_files("c.json")
