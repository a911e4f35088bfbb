"""Where a server listens, and the checks on that which come before any socket is bound."""

from __future__ import annotations

import ipaddress
import os
import re
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path

from lockstep.errors import InvalidArgument

TOKEN_VARIABLE = "LOCKSTEP_TOKEN"
_BACKLOG = 2048


@dataclass(frozen=True)
class Listener:
    """Where to listen. gRPC needs a `grpc_port`. `key` may be part of the `certificate`."""

    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int | None = None
    certificate: Path | None = None
    key: Path | None = None

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"

    def url(self, port: int) -> str:
        return f"{'https' if self.certificate else 'http'}://{self.address(port)}"

    def check(self, *, may_be_public: bool) -> None:
        if not may_be_public and not is_loopback(self.host):
            raise InvalidArgument(
                f"With --host {self.host!r}, anyone who reaches this machine could use the server. "
                f"Give a token in {TOKEN_VARIABLE} or --token-file, or say --allow-anonymous."
            )
        if self.certificate is None:
            if self.key is not None:
                raise InvalidArgument("--tls-key needs its certificate, in --tls-cert.")
            return
        try:
            # With an empty password, an encrypted key is an error and no prompt.
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.certificate, self.key, "")
        except OSError as error:
            raise InvalidArgument(
                f"Cannot use the certificate {str(self.certificate)!r}: {error}. Give it and its "
                "unencrypted key as PEM files, in --tls-cert and --tls-key."
            ) from None

    def bind(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            return socket.create_server((self.host, self.port), family=family, backlog=_BACKLOG)
        except OSError as error:
            raise InvalidArgument(
                f"Cannot listen on {self.host}, port {self.port}: {error}. Choose another --host "
                "or --port."
            ) from None


def is_loopback(host: str) -> bool:
    """Whether it is a loopback address or localhost. Other names may resolve anew each time."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def read_token(file: Path | None) -> str | None:
    """The token from a file or the environment: every user can see a command line."""
    given = (
        os.environ.get(TOKEN_VARIABLE) if file is None else file.read_text("utf-8-sig", "replace")
    )
    if given is None:
        return None
    if not re.fullmatch("[!-~]+", token := given.strip()):
        raise InvalidArgument(
            f"The token in {file or TOKEN_VARIABLE} must be one word of ASCII characters. "
            "`openssl rand -hex 32` makes one."
        )
    return token
