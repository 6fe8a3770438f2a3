"""A provider's URL often holds its key, which no message may repeat."""

import pytest
from aiohttp import web

from pbftnet_chain import RpcError
from pbftnet_chain.evm.rpc import open_rpc
from tests.chain.providers import serve


@pytest.mark.parametrize(
    ("url", "secret"),
    [
        ("http://{host}/v3/5ecret0f7he9r0vider", "5ecret0f7he9r0vider"),
        ("http://{host}/?apikey=5ecret%2Bkey", "5ecret+key"),
        ("http://me:5ec@{host}", "5ec"),
    ],
)
async def test_a_refusal_that_quotes_the_key_is_told_without_it(url, secret):
    async def refuse(request):
        # The second one straddles the place where a long message is cut.
        return web.json_response(
            {"error": {"message": f"{secret} has expired".ljust(297) + secret}}
        )

    async with serve(refuse) as port, open_rpc(url.format(host=f"127.0.0.1:{port}")) as rpc:
        with pytest.raises(RpcError, match="… has expired") as refusal:
            await rpc.request("eth_chainId")
    assert "5ec" not in str(refusal.value)
