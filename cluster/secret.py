"""The cluster's secret, which routers and nodes prove to each other before any token or page is sent."""

import hmac
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Literal

from baton.cluster.addresses import is_loopback
from baton.cluster.errors import StartError
from baton.cluster.settings import Settings
from baton.proto.cluster_pb2 import Proof

MIN_SECRET_CHARACTERS = 16
WRONG_SECRET = "the cluster secrets differ"

Side = Literal["caller", "answerer"]


def cluster_secret(settings: Settings) -> str:
    """The one that was given. On loopback, else this user's own, so that parts which are started by hand agree."""
    if settings.cluster_secret is not None:
        if len(settings.cluster_secret) < MIN_SECRET_CHARACTERS:
            raise StartError(f"--cluster-secret must have at least {MIN_SECRET_CHARACTERS} characters")
        return settings.cluster_secret
    if not is_loopback(settings.host):
        raise StartError(f"--host {settings.host} listens beyond loopback, which needs a --cluster-secret")
    return own_secret()


def own_secret() -> str:
    """Made at first use, in a file that only this user can read."""
    path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "baton/cluster-secret-v1"
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # A link appears whole or not at all, so parts that start together all read the first one's.
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
                print(secrets.token_hex(32), file=draft, flush=True)
                os.link(draft.name, path)
        secret = path.read_text().strip()
    except OSError as error:
        raise StartError(f"cannot keep a secret in {path} ({error.strerror}); pass --cluster-secret") from error
    if len(secret) < MIN_SECRET_CHARACTERS:
        raise StartError(f"the secret in {path} has fewer than {MIN_SECRET_CHARACTERS} characters; remove the file")
    return secret


class Handshake:
    """One end of one connection. The answerer challenges, the caller proves, and only then the answerer does."""

    def __init__(self, secret: str, answerer_id: str) -> None:
        # Bound to the answerer, so that a proof cannot be passed on to another node.
        self._key = hmac.digest(secret.encode(), answerer_id.encode(), "sha256")
        self._nonce = secrets.token_bytes(16)

    def challenge(self) -> Proof:
        return Proof(nonce=self._nonce)

    def prove(self, side: Side, theirs: Proof) -> Proof:
        return Proof(nonce=self._nonce, mac=self._mac(side, theirs.nonce, self._nonce))

    def accepts(self, side: Side, theirs: Proof) -> bool:
        return hmac.compare_digest(theirs.mac, self._mac(side, self._nonce, theirs.nonce))

    def _mac(self, side: Side, challenge: bytes, nonce: bytes) -> bytes:
        return hmac.digest(self._key, f"{side} {challenge.hex()} {nonce.hex()}".encode(), "sha256")
