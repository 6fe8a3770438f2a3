import pytest

from tests.chain.conftest import devnet  # noqa: F401
from tests.dashboard.browser import open_page
from tests.platform.conftest import idle_site, own_services_only, site  # noqa: F401


@pytest.fixture
async def page():
    async with open_page() as page:
        yield page
