"""The multiaddrs that nodes listen on and dial: a host and a TCP port."""

import socket
from typing import NamedTuple

from multiaddr import Multiaddr
from multiaddr.exceptions import Error as MultiaddrError

from pbftnet.errors import ConfigError

FAMILIES = {
    "ip4": socket.AF_INET,
    "ip6": socket.AF_INET6,
    "dns": socket.AF_UNSPEC,
    "dns4": socket.AF_INET,
    "dns6": socket.AF_INET6,
}


class Address(NamedTuple):
    kind: str
    host: str
    port: int

    @property
    def family(self) -> socket.AddressFamily:
        return FAMILIES[self.kind]

    def __str__(self) -> str:
        return f"/{self.kind}/{self.host}/tcp/{self.port}"


def parse_address(text: str) -> Address:
    try:
        (kind, host), (transport, port) = Multiaddr(text).items()
        if kind.name in FAMILIES and transport.name == "tcp":
            # The resolver takes this form, and raises no OSError for a name that has none.
            return Address(kind.name, host.encode("idna").decode().lower(), int(port))
    except MultiaddrError, ValueError:
        pass
    raise ConfigError(
        f"{text!r} is not an address. Write /ip4/192.0.2.1/tcp/7400, "
        "/ip6/2001:db8::1/tcp/7400 or /dns/node.example.org/tcp/7400."
    )
