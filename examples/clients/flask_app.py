"""Short links on a key-value committee, from Flask. Django and other blocking code are the same.

pbftnet init && pbftnet up
flask --app flask_app run                      (in another terminal)
curl -X PUT -d url=https://example.org localhost:5000/links/home
"""

from flask import Flask, abort, redirect, request

import pbftnet

app = Flask(__name__)
# One client for all threads. A worker that is forked from this process reconnects by itself.
client = pbftnet.connect_sync("pbftnet.toml")


@app.put("/links/<name>")
def save(name):
    key = request.headers.get("Idempotency-Key")
    client.submit(["put", f"links/{name}", request.form["url"]], idempotency_key=key)
    return "", 204


@app.get("/links/<name>")
def follow(name):
    return redirect(client.query(["get", f"links/{name}"]) or abort(404))


@app.errorhandler(pbftnet.PbftnetError)
def explain(error):
    return {"error": str(error)}, 504 if isinstance(error, pbftnet.OutcomeUnknown) else 422
