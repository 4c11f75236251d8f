"""Mutual TLS inside the cluster, for gRPC and the KV path, and plain TLS for the gateway."""

import ssl
from dataclasses import dataclass
from pathlib import Path

from baton.cluster.errors import StartError
from baton.cluster.settings import Settings


@dataclass(frozen=True)
class MutualTls:
    """PEM files. Both ends show a certificate that `ca` has signed."""

    ca: str
    cert: str
    key: str
    # The name to look for in a server's certificate, in place of the host that was dialled.
    server_name: str | None = None

    def pem(self) -> tuple[bytes, bytes, bytes]:
        """The contents of `ca`, `key` and `cert`, in the order that gRPC takes them."""
        return Path(self.ca).read_bytes(), Path(self.key).read_bytes(), Path(self.cert).read_bytes()

    def context(self, *, server_side: bool) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT)
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(self.ca)
        context.load_cert_chain(self.cert, self.key, password="")
        return context


def mutual_tls(settings: Settings) -> MutualTls | None:
    if not (settings.tls_ca or settings.tls_cert or settings.tls_key or settings.tls_server_name):
        return None
    if not (settings.tls_ca and settings.tls_cert and settings.tls_key):
        raise StartError("mutual TLS needs all of --tls-ca, --tls-cert and --tls-key")
    tls = MutualTls(settings.tls_ca, settings.tls_cert, settings.tls_key, settings.tls_server_name)
    try:
        tls.context(server_side=True)
    except OSError as error:
        raise StartError(f"cannot use --tls-ca, --tls-cert and --tls-key: {error.strerror}") from error
    return tls


def check_https(settings: Settings) -> None:
    if settings.ssl_keyfile and not settings.ssl_certfile:
        raise StartError("--ssl-keyfile needs --ssl-certfile")
    if settings.ssl_certfile:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, "")
        except OSError as error:
            raise StartError(f"cannot use --ssl-certfile and --ssl-keyfile: {error.strerror}") from error
