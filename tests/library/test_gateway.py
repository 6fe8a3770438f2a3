"""The HTTP gateway."""

import asyncio
import base64
from contextlib import asynccontextmanager

import httpx
import pytest

import pbftnet
from pbftnet.http_gateway.access import load_token
from pbftnet.http_gateway.server import serve_gateway
from tests.library.apps import Toolbox

TOKEN = "open-sesame"


@asynccontextmanager
async def caller_of(client):
    async with (
        serve_gateway(client, TOKEN, 0) as port,
        httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{port}",
            headers={"Authorization": f"Bearer {TOKEN}"},
            timeout=60,
            trust_env=False,
            verify=False,
        ) as http,
    ):
        yield http


@pytest.fixture
async def cluster():
    async with pbftnet.LocalCluster(Toolbox, nodes=1) as cluster:
        yield cluster


@pytest.fixture
async def http(cluster):
    async with caller_of(cluster.client) as http:
        yield http


def submit(http, request, headers=None, **options):
    return http.post("/submit", json={"request": request, **options}, headers=headers)


def problem(response):
    return response.status_code, response.json()["error"]["type"]


async def test_big_integers_and_bytes_arrive_and_return_exactly(cluster, http):
    sent = [2**200 + 1, {"$bytes": "AP8="}, {"$decimal": "9.90"}, "é"]
    assert (await submit(http, ["append", sent])).json() == {"reply": [sent]}
    assert cluster.nodes[0].app.items[0][:2] == [2**200 + 1, b"\0\xff"]
    answer = await http.post("/query", json={"request": ["items", None]})
    assert answer.json() == {"reply": [sent]}


async def test_a_repeat_with_its_idempotency_key_runs_once(http):
    for key in ("job-1", '"job-1"'):
        first = await submit(http, ["append", 1], {"Idempotency-Key": key})
        assert first.json() == {"reply": [1]}
    other = await submit(http, ["append", 2], {"Idempotency-Key": "job-1"})
    assert problem(other) == (422, "Refused")
    for key in ("", "k" * 257, b"\xff"):
        assert (await submit(http, ["append", 3], {"Idempotency-Key": key})).status_code == 400


async def test_each_error_has_its_status(http):
    rejected = await submit(http, ["reject", {"why": {"$bytes": "AA=="}}])
    assert problem(rejected) == (422, "Reject")
    assert rejected.json()["error"]["data"] == {"why": {"$bytes": "AA=="}}
    assert problem(await submit(http, ["unknown", 1])) == (500, "ApplicationError")
    assert problem(await submit(http, ["checked", 1])) == (422, "NotEndorsed")
    assert (await submit(http, ["checked", 1], endorse=True)).json() == {"reply": [1]}
    assert problem(await http.get("/nowhere")) == (404, "NotFound")
    assert (await http.get("/submit")).headers["Allow"] == "POST"


@pytest.mark.parametrize(
    "body",
    [
        *(b"", b"5", b"{}", b'{"request": 1, "timout": 1}', b'{"request": 1, "timeout": -1}'),
        *(rb'{"request": "\ud800"}', b'{"request": {"$decimal": "sNaN"}}'),
        b'{"request": ' + b"[" * 2000 + b"]" * 2000 + b"}",
    ],
    ids=range(8),
)
async def test_a_malformed_body_is_a_400(http, body):
    assert problem(await http.post("/submit", content=body)) == (400, "BadRequest")


async def test_bodies_are_bounded_with_or_without_a_length(http):
    async def chunks():
        for _ in range(25):
            yield bytes(2**20)

    for content in (bytes(25 * 2**20), chunks()):
        assert (await http.post("/submit", content=content)).status_code == 413
    too_large = {"$bytes": base64.b64encode(bytes(17 * 2**20)).decode()}
    assert problem(await submit(http, too_large)) == (413, "TooLarge")
    assert (await submit(http, 1, {"Content-Encoding": "gzip"})).status_code == 415


async def test_nothing_runs_without_the_token_or_for_a_web_page(cluster, http):
    for status, headers in [
        (401, {"Authorization": ""}),
        (401, {"Authorization": f"Basic {TOKEN}"}),
        (401, {"Authorization": f"Bearer {TOKEN[:-1]}"}),
        (401, {"Authorization": b"Bearer \xff"}),
        (403, {"Origin": "http://localhost:3000"}),
        (403, {"Origin": "null"}),
        (403, {"Host": "localhost.example"}),
    ]:
        for response in (
            await submit(http, ["append", 1], headers),
            await http.get("/watch", headers=headers),
            await http.options("/submit", headers=headers),
        ):
            assert response.status_code == status
            assert not any(name.startswith("access-control") for name in response.headers)
    assert cluster.nodes[0].app.items == []


async def test_a_key_that_is_not_admitted_is_a_403(cluster):
    async with (
        pbftnet.connect(cluster.config, pbftnet.Key.generate()) as stranger,
        caller_of(stranger) as http,
    ):
        assert problem(await submit(http, ["echo", 1])) == (403, "NotAdmitted")


async def test_an_outage_is_a_504_and_a_call_whose_caller_left_never_runs(tmp_path):
    config = pbftnet.found_committee(tmp_path, nodes=1)
    async with pbftnet.connect(config) as client, caller_of(client) as http:
        leaving = asyncio.create_task(submit(http, ["append", "left"]))
        assert problem(await submit(http, ["append", 0], timeout=0.1)) == (504, "OutcomeUnknown")
        leaving.cancel()
        await asyncio.wait([leaving])
        await http.get("/openapi.json")
        async with pbftnet.serve(config, id=0, app=Toolbox()):
            assert (await submit(http, ["append", 1])).json() == {"reply": [1]}


async def test_the_description_needs_no_token_and_its_paths_exist(http):
    description = (await http.get("/openapi.json", headers={"Authorization": ""})).json()
    assert description["paths"].keys() == {"/submit", "/query", "/watch"}
    for path in ("/submit", "/query"):
        assert (
            str((await http.post(path)).status_code)
            in description["paths"][path]["post"]["responses"]
        )


async def test_a_port_in_use_is_named(cluster, http):
    with pytest.raises(pbftnet.ConfigError, match=f"port {http.base_url.port}: it is in use"):
        async with serve_gateway(cluster.client, TOKEN, http.base_url.port):
            pass


def test_a_token_file_is_made_private_or_read_as_editors_save_it(tmp_path):
    path = tmp_path / "token"
    token = load_token(path)
    assert (len(token), path.stat().st_mode & 0o777, load_token(path)) == (64, 0o600, token)
    path.write_bytes(b"\xef\xbb\xbf secret\r\n\r\n")
    assert load_token(path) == "secret"
    for content in (b"\n", b"two words", "secret".encode("utf-16"), b"x" * 5000):
        path.write_bytes(content)
        with pytest.raises(pbftnet.ConfigError, match="does not hold a token"):
            load_token(path)
    with pytest.raises(pbftnet.ConfigError, match="cannot use the token file"):
        load_token(tmp_path)
