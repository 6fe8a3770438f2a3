"""The multiaddrs that nodes listen on and dial: a host and a TCP port."""

import asyncio
import re
import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple, Self

from pbftnet.errors import ConfigError

FAMILIES = {
    "ip4": socket.AF_INET,
    "ip6": socket.AF_INET6,
    "dns": socket.AF_UNSPEC,
    "dns4": socket.AF_INET,
    "dns6": socket.AF_INET6,
}

_MULTIADDR = re.compile(rf"/({'|'.join(FAMILIES)})/([^/%]{{1,253}})/tcp/([0-9]{{1,5}})/?")
# Wider than the multiaddr library's rule, which refuses containers' names such as app_node_1.
_NAME = re.compile(r"([a-z0-9_][a-z0-9_-]*\.)*[a-z0-9_][a-z0-9_-]*\.?")


class Address(NamedTuple):
    kind: str
    host: str
    port: int

    @classmethod
    def of_ip(cls, host: str, port: int) -> Self:
        return cls("ip6" if ":" in host else "ip4", host, port)

    @property
    def family(self) -> socket.AddressFamily:
        return FAMILIES[self.kind]

    @property
    def is_name(self) -> bool:
        return self.kind.startswith("dns")

    async def resolve(self) -> list[Self]:
        """The IP addresses that it stands for now. Raises socket.gaierror if there are none."""
        if not self.is_name:
            return [self]
        found = await asyncio.get_running_loop().getaddrinfo(
            self.host, self.port, family=self.family, type=socket.SOCK_STREAM
        )
        return list(dict.fromkeys(self.of_ip(str(each[4][0]), self.port) for each in found))

    def __str__(self) -> str:
        return f"/{self.kind}/{self.host}/tcp/{self.port}"


def parse_address(text: str) -> Address:
    if (match := _MULTIADDR.fullmatch(text)) and int(match[3]) < 2**16:
        with suppress(ValueError):
            return Address(match[1], _usual_spelling(match[1], match[2]), int(match[3]))
    raise ConfigError(
        f"{text!r} is not an address. Write /ip4/192.0.2.1/tcp/7400, "
        "/ip6/2001:db8::1/tcp/7400 or /dns/node.example.org/tcp/7400."
    )


def _usual_spelling(kind: str, host: str) -> str:
    if kind in ("ip4", "ip6"):
        return str(IPv4Address(host) if kind == "ip4" else IPv6Address(host))
    # The resolver takes this form, and raises no OSError for a name that has none.
    name = host.encode("idna").decode().lower()
    if not _NAME.fullmatch(name):
        raise ValueError(name)
    return name
