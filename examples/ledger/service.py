"""One bank's HTTP service, with that bank's node of the ledger running inside it.

    pip install fastapi uvicorn
    pbftnet init --clients treasury,north,south --app ledger:Ledger
    export LEDGER_TOKEN=$(openssl rand -hex 16)
    pbftnet node --id 3 &
    LEDGER_NODE=0 LEDGER_CLIENT=treasury uvicorn --factory service:from_environment --port 8000 &
    LEDGER_NODE=1 LEDGER_CLIENT=north uvicorn --factory service:from_environment --port 8001 &
    LEDGER_NODE=2 LEDGER_CLIENT=south uvicorn --factory service:from_environment --port 8002 &
    curl -X PUT -H "Authorization: Bearer $LEDGER_TOKEN" localhost:8001/accounts/north/savings

A node is one process, so run one worker. If the node fails, the service exits with 1, so that
whatever supervises it can start it again.
"""

import asyncio
import os
import secrets
import sys
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from ledger import Ledger
from pydantic import BaseModel

import pbftnet

STATUS = {"forbidden": 403, "missing": 404, "conflict": 409, "invalid": 422}

routes = APIRouter()


async def authorised_client(
    request: Request, bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]
):
    if not secrets.compare_digest(bearer.credentials.encode(), request.app.state.token.encode()):
        raise HTTPException(401, "wrong token")
    return request.app.state.client


Client = Annotated[pbftnet.Client, Depends(authorised_client)]
# Required, so that a caller who got no answer can always send a payment again.
IdempotencyKey = Annotated[str, Header(pattern=r"^[!-~]{1,128}$")]


class Payment(BaseModel, strict=True):
    to: str
    amount: int


@routes.put("/accounts/{account:path}")
async def open_account(account: str, client: Client):
    return {"balance": await client.submit({"op": "open", "account": account})}


@routes.get("/accounts/{account:path}")
async def read_account(account: str, client: Client):
    return {"balance": await client.query(account)}


@routes.post("/accounts/{account:path}/transfers")
async def transfer(account: str, payment: Payment, idempotency_key: IdempotencyKey, client: Client):
    request = {"op": "transfer", "from": account, **payment.model_dump()}
    return {"entry": await client.submit(request, idempotency_key=idempotency_key)}


@routes.post("/issues")
async def issue(payment: Payment, idempotency_key: IdempotencyKey, client: Client):
    request = {"op": "issue", **payment.model_dump()}
    return {"entry": await client.submit(request, idempotency_key=idempotency_key)}


async def explain(request, error):
    if isinstance(error, pbftnet.ApplicationError) and error.type == "Reject":
        return JSONResponse({"detail": error.data["detail"]}, STATUS[error.data["kind"]])
    # After 504 the payment may yet run, once. Repeating it with its key tells.
    known = {pbftnet.OutcomeUnknown: 504, pbftnet.Refused: 409, pbftnet.TooLarge: 413}
    return JSONResponse({"detail": str(error)}, known.get(type(error), 500))


def create_service(config, node_id, client_name, token):
    @asynccontextmanager
    async def lifespan(service):
        try:
            async with (
                pbftnet.serve(config, id=node_id, app=Ledger()),
                pbftnet.connect(config, key=client_name) as service.state.client,
            ):
                yield
        except Exception as error:
            # The node has died. Uvicorn would only log that, and go on answering with errors.
            asyncio.get_running_loop().call_soon(sys.exit, f"the node has stopped: {error}")
            raise

    service = FastAPI(lifespan=lifespan, exception_handlers={pbftnet.PbftnetError: explain})
    service.state.token = token
    service.include_router(routes)
    return service


def from_environment():
    node, client, token = (os.environ[f"LEDGER_{name}"] for name in ("NODE", "CLIENT", "TOKEN"))
    return create_service("pbftnet.toml", int(node), client, token)
