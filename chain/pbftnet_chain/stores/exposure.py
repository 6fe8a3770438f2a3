"""Signs that a kubo node is open to the public network. Its API does not say so itself."""

import ipaddress
import re
from collections.abc import Sequence
from typing import Any

# The project's own bootstrap peers and routers. One of the peers has only a number.
PUBLIC_SERVICE = re.compile(
    r"^auto$|libp2p\.io|ipfs\.io|ipfs\.dev|cid\.contact|/104\.131\.131\.82/|QmaCpDMGvV2BGHeYERU"
)


def exposure(config: dict[str, Any], addresses: Sequence[str]) -> str | None:
    """`addresses` are the node's own, and those of the peers that it is connected to."""
    peering = _section(config, "Peering").get("Peers") or []
    named = {
        "Bootstrap": config.get("Bootstrap") or [],
        "Peering.Peers": [address for peer in peering for address in peer.get("Addrs") or []],
        "Routing.DelegatedRouters": _section(config, "Routing").get("DelegatedRouters") or [],
    }
    for setting, entries in named.items():
        if any(map(PUBLIC_SERVICE.search, entries)):
            return f"its {setting} names a public service"
    # kubo does not start with a swarm key beside these defaults.
    autoconf = config.get("AutoConf")
    if autoconf is not None and autoconf.get("Enabled") is not False and not autoconf.get("URL"):
        return "AutoConf is on"
    # Only TCP can carry a private swarm.
    if any("/udp/" in address for address in addresses) and any(map(_is_global, addresses)):
        return "it is on the internet without a swarm key"
    return None


def _section(config: dict[str, Any], name: str) -> dict[str, Any]:
    return config.get(name) or {}


def _is_global(multiaddr: str) -> bool:
    found = re.match(r"/ip[46]/([^/]+)", multiaddr)
    return bool(found and ipaddress.ip_address(found[1]).is_global)
