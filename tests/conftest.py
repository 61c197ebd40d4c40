import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.sweeps import MODEL, REVISION, ROOT, Sweep
from tokensweep.cache.store import Store
from tokensweep.run.plan import Model

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Kept between test runs, so that the model is fetched once; never the user's own cache.
os.environ["TOKENSWEEP_CACHE"] = str(ROOT / ".venv" / "test-cache")


@pytest.fixture(scope="session")
def field_data():
    """Real files that are not part of the project."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"{folder} is absent")
    return folder


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return Store(tmp_path_factory.mktemp("pins"))


@pytest.fixture(scope="session")
def tokenizer_folder(store) -> Path:
    return store.tokenizer(Model(id=MODEL, tokenizer=MODEL, tokenizer_revision=REVISION))


@pytest.fixture
def sweep(tmp_path):
    with Sweep(tmp_path / "work") as working_folder:
        yield working_folder
