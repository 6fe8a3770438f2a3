"""The dashboard's routes, and the headers that keep other sites and their code out."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.resources import files
from pathlib import PurePosixPath
from typing import Any

import msgspec
from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from pbftnet import Config, ConfigError, connect
from pbftnet.config.key_files import status_key
from pbftnet.http_gateway.loopback import HOST, check_host, listen
from pbftnet_cli.dashboard.committee import CommitteeFeed, follow_committee
lazy from pbftnet_cli.dashboard.chain import ChainFeed, follow_chain

_HEADERS = {
    # Trusted types make the browser refuse any string as HTML.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_STOP_GRACE_S = 0.5


@asynccontextmanager
async def serve_dashboard(config: Config, port: int, key: str | None = None) -> AsyncIterator[str]:
    """Serve on loopback for the length of the block. Gives the URL; port 0 takes a free one."""
    async with AsyncExitStack() as stack:
        routes = _Routes(await _committee(stack, config, key), await _chain(stack, config))
        app = web.Application(middlewares=[_refuse_other_sites])
        app.on_response_prepare.append(_add_headers)
        app.router.add_get("/api/overview", routes.overview)
        app.router.add_get("/api/tasks/{address}", routes.task)
        app.router.add_get(r"/{file:((uplot/)?\w[\w.]{0,40})?}", _page_file)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=_STOP_GRACE_S)
        port = await stack.enter_async_context(listen(runner, port, "dashboard"))
        yield f"http://{HOST}:{port}"


async def _committee(stack: AsyncExitStack, config: Config, key: str | None) -> CommitteeFeed | str:
    """The feed, or why there is none."""
    try:
        chosen = key or status_key(config)
    except ConfigError as error:
        if not config.is_on_chain:
            raise
        # Publishers and trainers have no such key, and the tasks need none.
        return str(error)
    client = await stack.enter_async_context(connect(config, chosen))
    return await stack.enter_async_context(follow_committee(client))


async def _chain(stack: AsyncExitStack, config: Config) -> ChainFeed | str | None:
    """The feed, or why there is none; None if the committee is on no chain."""
    if not config.is_on_chain:
        return None
    try:
        return await stack.enter_async_context(follow_chain(config))
    except ModuleNotFoundError:
        return 'they need the `chain` extra. In pbftnet\'s source folder: pip install ".[chain]"'


class _Routes:
    def __init__(self, committee: CommitteeFeed | str, chain: ChainFeed | str | None) -> None:
        self._committee = committee
        self._chain = chain

    async def overview(self, request: web.Request) -> web.Response:
        chain: dict[str, Any] | None
        match self._chain:
            case None:
                chain = None
            case str(cause):
                chain = {"missing": cause}
            case feed:
                chain = await feed.overview()
        members = self._committee
        committee = {"error": members} if isinstance(members, str) else members.latest
        return _json({"committee": committee, "chain": chain})

    async def task(self, request: web.Request) -> web.Response:
        try:
            round = int(request.query["round"]) if "round" in request.query else None
        except ValueError:
            raise web.HTTPBadRequest(text="`round` is a whole number") from None
        chain, address = self._chain, request.match_info["address"]
        if not chain or isinstance(chain, str) or not (task := await chain.task(address, round)):
            raise web.HTTPNotFound(text="/api/overview lists no such task")
        return _json(task)


async def _page_file(request: web.Request) -> web.Response:
    name = request.match_info["file"] or "index.html"
    file, kind = files(__package__) / "page" / name, _TYPES.get(PurePosixPath(name).suffix)
    if kind is None or not file.is_file():
        raise web.HTTPNotFound
    return web.Response(body=file.read_bytes(), content_type=kind, charset="utf-8")


@web.middleware
async def _refuse_other_sites(request: web.Request, handler: Handler) -> web.StreamResponse:
    check_host(request, "dashboard")
    own = f"http://{request.headers.get(hdrs.HOST)}"
    if request.headers.get(hdrs.ORIGIN, own) != own:
        raise web.HTTPForbidden(text="other sites' pages may not read the dashboard")
    return await handler(request)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def _json(document: dict[str, Any]) -> web.Response:
    return web.Response(body=msgspec.json.encode(document), content_type="application/json")
