import shutil

import pytest

from tests.conftest import need
from tests.power.rig import build_nvml


@pytest.fixture(scope="session")
def nvml(tmp_path_factory):
    """An environment in which the real pynvml loads the stand-in library."""
    need(None if shutil.which("gcc") else "gcc builds the stand-in for libnvidia-ml, and is absent")
    return build_nvml(tmp_path_factory.mktemp("nvml"))
