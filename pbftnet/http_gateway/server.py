"""The gateway's routes, and the status that each error gets."""

from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from importlib.resources import files
from typing import Annotated, Any

import msgspec
from aiohttp import hdrs, web

from pbftnet import errors
from pbftnet.client.client import DEFAULT_TIMEOUT_S, Client, check_idempotency_key
from pbftnet.client.coalescing import Coalescer
from pbftnet.client.futures import NotAdmitted
from pbftnet.client.json_values import MAX_JSON_BYTES, from_json, notice_to_json, to_json
from pbftnet.client.watch import check_cursor
from pbftnet.http_gateway.access import check_site, check_token
from pbftnet.http_gateway.loopback import listen

_DESCRIPTION_PATH = "/openapi.json"
_JSON = "application/json"
_STOP_GRACE_S = 2.0
_HEARTBEAT_S = 15.0
_COMMENT = b":\n\n"
_RESUME_PATIENCE_S = 0.25
_STATUSES = {
    NotAdmitted: 403,
    errors.Compacted: 410,
    errors.TooLarge: 413,
    errors.Refused: 422,
    errors.OutcomeUnknown: 504,
    errors.PbftnetError: 503,
}


class _Query(msgspec.Struct, forbid_unknown_fields=True):
    request: Any
    timeout: Annotated[float, msgspec.Meta(gt=0, le=86_400)] = DEFAULT_TIMEOUT_S


class _Submission(_Query):
    endorse: bool = False


@asynccontextmanager
async def serve_gateway(client: Client, token: str, port: int) -> AsyncIterator[int]:
    """Serve on loopback for the length of the block. Gives the port; 0 takes a free one."""
    # The low-level server, since `web.Application` takes more CPU for each call.
    server = web.Server(
        _Routes(client, token).handle,
        access_log=None,
        auto_decompress=False,
        handler_cancellation=True,  # A call whose caller has gone is dropped, if still unsent.
    )
    runner = web.ServerRunner(server, shutdown_timeout=_STOP_GRACE_S)
    async with listen(runner, port, "gateway") as port:
        yield port


class _Routes:
    def __init__(self, client: Client, token: str) -> None:
        self._client = client
        self._token = token
        self._coalescer = Coalescer()
        self._handlers = {
            "/submit": (hdrs.METH_POST, self._submit),
            "/query": (hdrs.METH_POST, self._query),
            "/watch": (hdrs.METH_GET, self._watch),
            _DESCRIPTION_PATH: (hdrs.METH_GET, self._describe),
        }

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            check_site(request)
            if (path := request.path) != _DESCRIPTION_PATH:
                check_token(request, self._token)
            if path not in self._handlers:
                raise web.HTTPNotFound(text=f"the routes are {', '.join(self._handlers)}")
            method, handler = self._handlers[path]
            if request.method != method:
                raise web.HTTPMethodNotAllowed(request.method, [method], text=f"use {method}")
            return await handler(request)
        except web.HTTPError as error:
            problem = {"type": type(error).__name__.removeprefix("HTTP"), "message": error.text}
            response = _json({"error": problem}, error.status)
            for name in error.headers.keys() & {hdrs.ALLOW, hdrs.WWW_AUTHENTICATE}:
                response.headers[name] = error.headers[name]
            return response
        except errors.PbftnetError as error:
            return _json(*_explain(error))

    async def _submit(self, request: web.BaseRequest) -> web.Response:
        key = _idempotency_key(request)
        call = await _read(request, _Submission)
        # Callers are independent, so one's endorsement need not hold up the others.
        return await self._reply(
            lambda: self._client.submit(
                call.request,
                call.timeout,
                idempotency_key=key,
                endorse=call.endorse,
                in_order=False,
            )
        )

    async def _query(self, request: web.BaseRequest) -> web.Response:
        call = await _read(request, _Query)
        return await self._reply(lambda: self._client.query(call.request, call.timeout))

    async def _watch(self, request: web.BaseRequest) -> web.StreamResponse:
        since = _cursor(request)
        response = web.StreamResponse(
            headers={hdrs.CONTENT_TYPE: "text/event-stream", hdrs.CACHE_CONTROL: "no-store"}
        )
        async with self._client.watch(since) as watch:
            # So that a cursor that is gone can be told by the status.
            notices = [] if since is None else await watch.take(_RESUME_PATIENCE_S)
            with suppress(ConnectionError):
                await response.prepare(request)
                try:
                    while True:
                        events = (f"id: {n.cursor}\ndata: {notice_to_json(n)}\n\n" for n in notices)
                        await response.write("".join(events).encode() or _COMMENT)
                        notices = await watch.take(_HEARTBEAT_S)
                except errors.PbftnetError as error:
                    event = f"event: error\ndata: {to_json(_explain(error)[0])}\n\n"
                    await response.write(event.encode())
        return response

    async def _describe(self, request: web.BaseRequest) -> web.Response:
        description = files(__package__).joinpath("openapi.json").read_bytes()
        return web.Response(body=description, content_type=_JSON)

    async def _reply(self, call: Callable[[], Coroutine[Any, Any, Any]]) -> web.Response:
        try:
            reply = await self._coalescer.run(call)
        except errors.PbftnetError:
            raise
        except (TypeError, ValueError) as error:
            raise web.HTTPBadRequest(text=f"the request was not sent: {error}") from None
        return _json({"reply": reply})


async def _read[Call: _Query](request: web.BaseRequest, kind: type[Call]) -> Call:
    if (size := request.content_length or 0) > MAX_JSON_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_JSON_BYTES, size)
    if request.headers.get(hdrs.CONTENT_ENCODING, "identity") != "identity":
        raise web.HTTPUnsupportedMediaType(text="send the body uncompressed")
    if hdrs.EXPECT in request.headers and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    body = bytearray()
    while not request.content.at_eof():
        body += await request.content.readany()
        if len(body) > MAX_JSON_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_JSON_BYTES, len(body))
    try:
        return msgspec.convert(from_json(body), kind)
    except ValueError as error:
        text = f'the body is not JSON of the form {{"request": …}}: {error}'
        raise web.HTTPBadRequest(text=text) from None


def _idempotency_key(request: web.BaseRequest) -> str | None:
    keys = request.headers.getall("Idempotency-Key", ())
    if not keys:
        return None
    # The header's standard puts it in quotes, and most callers do not.
    key = keys[0][1:-1] if keys[0].startswith('"') and keys[0].endswith('"') else keys[0]
    try:
        if len(keys) > 1 or not key:
            raise ValueError("give one, and not an empty one")
        check_idempotency_key(key)
    except ValueError as error:
        raise web.HTTPBadRequest(text=f"Idempotency-Key: {error}") from None
    return key


def _cursor(request: web.BaseRequest) -> int | None:
    text = request.headers.get(hdrs.LAST_EVENT_ID) or request.query.get("since")
    try:
        check_cursor(since := None if text is None else int(text))
    except ValueError:
        raise web.HTTPBadRequest(text="`since` is a notice's cursor, or 0") from None
    return since


def _explain(error: errors.PbftnetError) -> tuple[dict[str, Any], int]:
    problem: dict[str, Any] = {"type": type(error).__name__, "message": str(error)}
    if not isinstance(error, errors.ApplicationError):
        status = next(code for kind, code in _STATUSES.items() if isinstance(error, kind))
    elif error.type == errors.Reject.__name__:
        problem, status = problem | {"type": error.type, "data": error.data}, 422
    else:
        status = 500
    return {"error": problem}, status


def _json(document: dict[str, Any], status: int = 200) -> web.Response:
    try:
        body = to_json(document).encode() + b"\n"
    except ValueError as error:
        problem = {"type": "BadGateway", "message": f"the call ran, but of its reply, {error}"}
        return _json({"error": problem}, 502)
    return web.Response(body=body, status=status, content_type=_JSON)
