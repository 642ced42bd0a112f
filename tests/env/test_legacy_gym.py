import pytest

from tests.env.processes import GYM_VERSIONS, ROOT, gym_python, python

pytestmark = pytest.mark.slow


@pytest.fixture(params=GYM_VERSIONS)
def release(request):
    return request.param, gym_python(request.param)


def test_time_limits_seeding_resuming_rendering_wrappers_and_training(release, tmp_path):
    version, executable = release
    checks = ROOT / "tests" / "env" / "legacy_checks.py"
    assert python(checks, version, executable=executable, cwd=tmp_path).stdout == "checked\n"
