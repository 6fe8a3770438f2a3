"""One proxy that stands before a chain, and behaves as real providers do."""

import contextlib
import random
import time

import aiohttp
from aiohttp import web

MODES = {
    "pruned state": {"kept_states": 128, "finality_blocks": 600},
    "lagging replicas": {"replica_lag_s": 0.1, "receipt_lag_s": 0.1},
    "small log ranges": {"max_log_blocks": 10},
    "errors over HTTP 400": {"error_status": 400, "max_log_blocks": 50},
    "no finalized": {"knows_finalized": False},
}
# Where each method that reads state has its block.
BLOCK_AT = dict.fromkeys(
    ("eth_call", "eth_estimateGas", "eth_getBalance", "eth_getCode", "eth_getTransactionCount"), 1
) | {"eth_getBlockByNumber": 0}


class Refusal(Exception):
    def __init__(self, message, code=-32000):
        self.error = {"code": code, "message": message}


class RpcProxy:
    """Stands at `url`, and misbehaves as its attributes say."""

    def __init__(self, session, upstream):
        self.session = session
        self.upstream = upstream
        self.url = None
        self.down = False
        self.lost_replies = {}
        """By method: how many replies to drop after the chain has acted."""
        self.lost_requests = {}
        self.refusals = {}
        """By method: the message of the error that it gets."""
        self.refusals_after_acting = {}
        self.rate_limited = 0
        """How many requests to answer with HTTP 429."""
        self.error_status = 200
        self.max_log_blocks = None
        self.knows_finalized = True
        self.finality_blocks = None
        """How far `finalized` is behind, if not as upstream has it."""
        self.kept_states = None
        self.replica_lag_s = 0
        """Half of the requests go to a server that is this far behind."""
        self.receipt_lag_s = 0
        """No server has a receipt before then."""
        self.estimate_lag_s = 0
        """Gas is estimated this far back, whichever block is asked for."""
        self.seen = []
        """The method of every request."""
        self._arrivals = {}
        self._random = random.Random(0)

    async def handle(self, request):
        call = await request.json()
        method = call["method"]
        self.seen.append(method)
        if self.down or self._spend(self.lost_requests, method):
            return self._hang_up(request)
        if self.rate_limited:
            self.rate_limited -= 1
            return web.Response(status=429)
        try:
            reply = await self._answer(method, list(call["params"]))
        except Refusal as refusal:
            reply = {"error": refusal.error}
        if self._spend(self.lost_replies, method):
            return self._hang_up(request)
        status = self.error_status if "error" in reply else 200
        return web.json_response(reply | {"jsonrpc": "2.0", "id": call["id"]}, status=status)

    async def _answer(self, method, params):
        if method in self.refusals:
            raise Refusal(self.refusals[method])
        head = await self._head(self.replica_lag_s * self._random.randrange(2))
        if method == "eth_blockNumber" and head is not None:
            return {"result": hex(head)}
        if method == "eth_getLogs":
            self._check_range(params[0], head)
        if (at := BLOCK_AT.get(method)) is not None:
            params[at] = self._resolve(params[at], head, needs_state=bool(at))
            if params[at] is None:
                return {"result": None}
            if method == "eth_estimateGas" and self.estimate_lag_s:
                params[at] = hex(await self._head(self.estimate_lag_s))
        reply = await self.forward(method, *params)
        if method in self.refusals_after_acting:
            raise Refusal(self.refusals_after_acting[method])
        receipt = method == "eth_getTransactionReceipt" and head and reply.get("result")
        if receipt and int(receipt["blockNumber"], 16) > await self._head(self.receipt_lag_s):
            return {"result": None}
        return reply

    async def _head(self, seconds_ago):
        """None, to save a request, where no mode cares."""
        lags = (self.replica_lag_s, self.receipt_lag_s, self.estimate_lag_s)
        if not any((*lags, self.kept_states, self.finality_blocks)):
            return None
        head = int((await self.forward("eth_blockNumber"))["result"], 16)
        self._arrivals.setdefault(head, time.monotonic() if self._arrivals else float("-inf"))
        then = time.monotonic() - seconds_ago
        return next(block for block, at in reversed(self._arrivals.items()) if at <= then)

    def _resolve(self, tag, head, needs_state):
        if tag == "finalized" and not self.knows_finalized:
            raise Refusal("invalid argument 0: hex string without 0x prefix", -32602)
        if tag == "finalized" and self.finality_blocks:
            tag = hex(max(0, head - self.finality_blocks))
        if head is None or tag == "finalized":
            return tag
        number = int(tag, 16) if tag.startswith("0x") else head
        if number > head and needs_state:
            raise Refusal("header not found")
        if needs_state and self.kept_states and number <= head - self.kept_states:
            raise Refusal(f"missing trie node {'5c' * 32} (path ) state is not available")
        return hex(number) if number <= head else None

    def _check_range(self, query, head):
        first, last = (int(query[end], 16) for end in ("fromBlock", "toBlock"))
        if self.max_log_blocks and last - first >= self.max_log_blocks:
            raise Refusal("block range too large", -32005)
        if head is not None and last > head:
            raise Refusal("block range extends beyond current head block", -32602)

    async def forward(self, method, *params):
        call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        async with self.session.post(self.upstream, json=call) as response:
            return await response.json()

    def _spend(self, counts, method):
        counts[method] = counts.get(method, 0) - 1
        return counts[method] >= 0

    def _hang_up(self, request):
        if request.transport:
            request.transport.abort()
        return web.Response()


@contextlib.asynccontextmanager
async def serve(handle, ssl_context=None):
    """Gives the port, on loopback, at which `handle` gets every POST."""
    application = web.Application(client_max_size=2**27)
    application.router.add_post("/{path:.*}", handle)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=ssl_context).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


@contextlib.asynccontextmanager
async def run_proxy(upstream, mode=None):
    async with aiohttp.ClientSession() as session:
        proxy = RpcProxy(session, upstream)
        vars(proxy).update(MODES[mode] if mode else {})
        async with serve(proxy.handle) as port:
            proxy.url = f"http://127.0.0.1:{port}"
            yield proxy
