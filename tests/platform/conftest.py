import pytest

from tests.chain.conftest import devnet  # noqa: F401
from tests.platform.sites import open_site


@pytest.fixture(autouse=True)
def own_services_only(monkeypatch):
    monkeypatch.delenv("PBFTNET_RPC", raising=False)
    monkeypatch.delenv("PBFTNET_STORE", raising=False)
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")


@pytest.fixture
async def idle_site(tmp_path, devnet):  # noqa: F811
    async with open_site(tmp_path, devnet) as site:
        yield site


@pytest.fixture
async def site(idle_site):
    await idle_site.start_all()
    return idle_site
