"""Another folder's conftest.py may import these fixtures."""

import pytest

from pbftnet_chain.devnet import run_devnet
from tests.chain.services import run_anvil
from tests.chain.world import open_world


@pytest.fixture
async def devnet():
    async with run_devnet() as url:
        yield url


@pytest.fixture
def anvil(tmp_path):
    with run_anvil(tmp_path) as url:
        yield url


@pytest.fixture(params=["devnet", "anvil"])
def rpc(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
async def world(rpc):
    async with open_world(rpc) as world:
        yield world
