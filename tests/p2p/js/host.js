// An unmodified js-libp2p host that echoes messages. It reads one JSON line from standard input,
// {seed, protocol, dial}, prints a JSON line for each step, and stops when its input closes.
import { createInterface } from 'node:readline'
import { noise } from '@chainsafe/libp2p-noise'
import { yamux } from '@chainsafe/libp2p-yamux'
import { generateKeyPairFromSeed } from '@libp2p/crypto/keys'
import { identify } from '@libp2p/identify'
import { ping } from '@libp2p/ping'
import { tcp } from '@libp2p/tcp'
import { lpStream } from '@libp2p/utils'
import { multiaddr } from '@multiformats/multiaddr'
import { createLibp2p } from 'libp2p'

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
  const stream = lpStream(await connection.newStream(protocol, patiently()))
  for (const message of messages) await stream.write(message, patiently())
  const matches = []
  for (const message of messages) {
    matches.push(message.equals((await stream.read(patiently())).subarray()))
  }
  return matches
}

await host.handle(protocol, async (stream, connection) => {
  const messages = lpStream(stream)
  report(await examine(connection))
  while (true) await messages.write(await messages.read())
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
