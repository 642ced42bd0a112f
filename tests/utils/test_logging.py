import struct

from tensorboardX.proto.event_pb2 import Event

from tests.env.processes import python


def events(folder):
    found = []
    for path in folder.glob("events.*"):
        data = path.read_bytes()
        while data:
            (size,) = struct.unpack("<Q", data[:8])
            event = Event.FromString(data[12 : 12 + size])
            found += [(event.step, v.tag, v.simple_value) for v in event.summary.value]
            data = data[16 + size :]
    return sorted(found)


def test_the_log_goes_to_the_screen_and_a_file_and_deletes_nothing(tmp_path):
    (tmp_path / "log.log").write_text("earlier\n")
    (tmp_path / "job.py").write_text("""
from parl_algos.utils import logger
logger.set_dir(".")
logger.info("step %d", 3)
logger.set_level(logger.WARNING)
logger.info("dropped")
logger.set_dir("other")
logger.warn("moved to %s", logger.get_dir())
""")
    first, second = python("job.py", cwd=tmp_path).stdout.splitlines()
    assert first.endswith("INFO job.py:4 step 3") and second.endswith("moved to other")
    assert (tmp_path / "log.log").read_text() == f"earlier\n{first}\n"
    assert (tmp_path / "other" / "log.log").read_text() == f"{second}\n"


def test_curves_go_on_after_close_and_a_second_run_gets_its_own_folder(tmp_path):
    (tmp_path / "job.py").write_text("""
import numpy as np
from parl_algos.utils import summary, tensorboard
summary.add_scalar("loss", np.float32([0.5]), 1e3)
summary.close()
tensorboard.add_scalar("loss", 2, np.int64(2000))
summary.add_histogram("weights", [1.0, 2.0], 3000)
""")
    python("job.py", cwd=tmp_path), python("job.py", cwd=tmp_path)
    expected = [(1000, "loss", 0.5), (2000, "loss", 2), (3000, "weights", 0)]
    assert [events(folder) for folder in (tmp_path / "train_log").iterdir()] == [expected] * 2


def test_curves_survive_a_sudden_end(tmp_path):
    code = """
import os
from parl_algos.utils import logger, summary
logger.set_dir("log")
for step in range(50):
    summary.add_scalar("x", step, step)
os._exit(0)
"""
    python("-c", code, cwd=tmp_path)
    assert events(tmp_path / "log") == [(step, "x", step) for step in range(50)]
