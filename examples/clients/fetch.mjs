// A key-value committee, from Node.js.
//
//     pbftnet init && pbftnet up
//     pbftnet gateway --token-file token          (in another terminal)
//     node fetch.mjs                              (in a third)

import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { Readable } from "node:stream";

const gateway = process.argv[2] ?? "http://127.0.0.1:7480";
const authorization = `Bearer ${readFileSync("token", "utf8").trim()}`;

// JSON.parse alone would round integers past 2^53.
const parse = (text) =>
  JSON.parse(text, (_, value, { source }) => {
    if (/^-?\d+$/.test(source) && !Number.isSafeInteger(value)) return BigInt(source);
    return typeof value?.$bytes === "string" ? Uint8Array.fromBase64(value.$bytes) : value;
  });

const stringify = (document) =>
  JSON.stringify(document, (_, value) => {
    if (typeof value === "bigint") return JSON.rawJSON(String(value));
    return value instanceof Uint8Array ? { $bytes: value.toBase64() } : value;
  });

const failure = ({ error }) => new Error(error.message, { cause: error });

async function send(path, { headers, ...options } = {}) {
  const response = await fetch(gateway + path, { headers: { authorization, ...headers }, ...options });
  if (!response.ok) throw failure(parse(await response.text()));
  return response;
}

async function call(path, request, headers) {
  const response = await send(path, { method: "POST", body: stringify({ request }), headers });
  return parse(await response.text()).reply;
}

async function* notices(response) {
  for await (const line of createInterface(Readable.fromWeb(response.body))) {
    if (!line.startsWith("data: ")) continue;
    const event = parse(line.slice("data: ".length));
    if (event.error) throw failure(event);
    yield event;
  }
}

const changes = await send("/watch");
const value = [2n ** 64n + 1n, new Uint8Array([0, 255])];
await call("/submit", ["put", "exact", value], { "Idempotency-Key": crypto.randomUUID() });
console.log(await call("/query", ["get", "exact"]));
for await (const notice of notices(changes)) {
  console.log("changed:", notice.value[1]);
  process.exit();
}
