"""The allow-list of the HTTP reader: which URLs may be fetched, and at which addresses."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

import httpx

from checkrein.errors import ToolError, UsageError

_ENTRY = re.compile(r"(\*\.)?([\w.-]+|\[[0-9a-fA-F:.]+\])(?::(\d{1,5}))?")
_LOOPBACK = (ip_network("127.0.0.0/8"), ip_network("::1"))


class AllowList:
    def __init__(self, entries: Iterable[str]) -> None:
        self.shown: list[str] = []
        self._hosts: list[tuple[bool, str, int | None]] = []  # subdomains, host, port
        self._networks: list[IPv4Network | IPv6Network] = []
        for entry in [entries] if isinstance(entries, str) else entries:
            try:
                self._add(entry.strip())
            except (ValueError, httpx.InvalidURL):
                raise UsageError(
                    f"{entry!r} is not a host. Write example.com, *.example.com, localhost:8080 "
                    "or a network such as 10.0.0.0/8, with no scheme or path."
                ) from None

    def _add(self, entry: str) -> None:
        if match := _ENTRY.fullmatch(entry):
            host = _host(httpx.URL(f"http://{match[2]}"))
            self._hosts.append((bool(match[1]), host, int(match[3]) if match[3] else None))
            self.shown.append(entry)
        elif "/" in entry:
            self._networks.append(ip_network(entry))
        else:
            self._add(f"[{IPv6Address(entry)}]")

    def check(self, url: httpx.URL) -> None:
        if url.scheme not in ("http", "https") or not url.host or url.userinfo:
            message = "Give an http:// or https:// URL, without a user name or password."
            raise ToolError("invalid_arguments", message)
        host, port = _host(url), port_of(url)
        for subdomains, allowed, allowed_port in self._hosts:
            fits = host.endswith(f".{allowed}") if subdomains else host == allowed
            if fits and allowed_port in (None, port):
                return
        listed = ", ".join(self.shown) or "none"
        raise ToolError("forbidden", f"{host}:{port} is not an allowed host. Allowed: {listed}.")

    def usable(self, url: httpx.URL, addresses: list[str]) -> list[str]:
        """The addresses that may be used. A name's DNS could point into the user's own network."""
        host = _host(url)
        networks = [*self._networks, *(_LOOPBACK if host == "localhost" else ())]
        usable = []
        for text in addresses:
            address = ip_address(text)
            address = getattr(address, "ipv4_mapped", None) or address
            if address.is_global or text == host or any(address in net for net in networks):
                usable.append(text)
        if not usable:
            message = f"{host} has only private addresses, and their network is not allowed."
            raise ToolError("forbidden", message)
        return usable


def port_of(url: httpx.URL) -> int:
    return url.port or (443 if url.scheme == "https" else 80)


def _host(url: httpx.URL) -> str:
    return url.raw_host.decode().lower().removesuffix(".")
