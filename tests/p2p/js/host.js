// An unmodified js-libp2p host that echoes messages. It reads one JSON line from standard input,
// {seed, protocol, dial}, prints a JSON line for each step, and stops when its input closes.
import { createInterface } from 'node:readline'
import { noise } from '@chainsafe/libp2p-noise'
import { yamux } from '@chainsafe/libp2p-yamux'
import { generateKeyPairFromSeed } from '@libp2p/crypto/keys'
import { identify } from '@libp2p/identify'
import { ping } from '@libp2p/ping'
import { tcp } from '@libp2p/tcp'
import { multiaddr } from '@multiformats/multiaddr'
import { decode, encode } from 'it-length-prefixed'
import { createLibp2p } from 'libp2p'

// js-libp2p's dependencies use this, and Node.js has it only from version 22.
Promise.withResolvers ??= () => {
  const deferred = {}
  deferred.promise = new Promise((resolve, reject) => Object.assign(deferred, { resolve, reject }))
  return deferred
}

const report = (value) => console.log(JSON.stringify(value))
const patiently = () => ({ signal: AbortSignal.timeout(60_000) })

const lines = createInterface({ input: process.stdin })[Symbol.asyncIterator]()
const { seed, protocol, dial } = JSON.parse((await lines.next()).value)

const host = await createLibp2p({
  privateKey: await generateKeyPairFromSeed('Ed25519', Buffer.from(seed, 'hex')),
  addresses: { listen: ['/ip4/127.0.0.1/tcp/0'] },
  transports: [tcp()],
  connectionEncrypters: [noise()],
  streamMuxers: [yamux()],
  services: { identify: identify({ runOnConnectionOpen: false }), ping: ping() }
})

async function examine (connection) {
  const { agentVersion, protocols } = await host.services.identify.identify(connection, patiently())
  const milliseconds = await host.services.ping.ping(connection.remotePeer, patiently())
  return { agentVersion, protocols, milliseconds, peer: connection.remotePeer.toString() }
}

async function exchange (connection, messages) {
  const stream = await connection.newStream(protocol, patiently())
  const echoes = []
  const { promise: finished, resolve: finish } = Promise.withResolvers()
  const sending = stream.sink((async function * () {
    yield * encode(messages)
    await finished
  })())
  for await (const echo of decode(stream.source)) {
    if (echoes.push(echo.subarray()) === messages.length) finish()
  }
  await sending
  return echoes.map((echo, index) => messages[index].equals(echo))
}

await host.handle(protocol, async ({ stream, connection }) => {
  report(await examine(connection))
  await stream.sink(encode(decode(stream.source)))
})
report({ address: host.getMultiaddrs()[0].toString().split('/p2p/')[0] })

if (dial) {
  try {
    const connection = await host.dial(multiaddr(dial), patiently())
    report(await examine(connection))
    report(await exchange(connection, [Buffer.from('hello'), Buffer.alloc(1_000_000, 'abc')]))
  } catch (error) {
    report({ error: error.message })
  }
}

await lines.next()
await host.stop()
