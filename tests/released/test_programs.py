"""The examples of each release, and the Python in its manual, run unedited.

Those that are still the same today are run by ``test_examples`` and ``test_docs``.
"""

import subprocess
from pathlib import Path

import pytest

from tests.env.processes import python
from tests.test_docs import blocks

ROOT = Path(__file__).parents[2]
RELEASES = [record.stem.partition("-")[2] for record in Path(__file__).parent.glob("*.jsonl")]
SHORT_RUNS = {
    "a2c_atari.py": "--steps 80",
    "ddpg_pendulum.py": "--steps 1020",
    "own_network.py": "--steps 1020",
    "td3_mujoco.py": "--env Hopper-v5 --stop-at 0",
}


def git(*words):
    return subprocess.run(["git", *words], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_what_has_since_been_rewritten_still_runs(release, tmp_path):
    changed = git("diff", "--name-only", "--diff-filter=MD", "--no-renames", release, "--")
    if changed.returncode:
        pytest.skip("this copy has no history")
    for name in changed.stdout.split():
        is_example = name.startswith("examples/") and name.endswith(".py")
        if not (is_example or name.endswith(".md")):
            continue
        folder = tmp_path / name
        folder.mkdir(parents=True)
        then = folder / Path(name).name
        then.write_text(git("show", f"{release}:{name}").stdout)
        if is_example:
            python(then, *SHORT_RUNS.get(then.name, "").split(), cwd=folder)
        elif not (ROOT / name).exists() or blocks(then, "python") != blocks(ROOT / name, "python"):
            (folder / "page.py").write_text("\n".join(blocks(then, "python")))
            python("page.py", cwd=folder)
