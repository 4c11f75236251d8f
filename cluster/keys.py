"""The bearer tokens that callers show, over HTTP and gRPC alike."""

import hmac
from dataclasses import dataclass, field

from baton.cluster.errors import RequestError, StartError
from baton.proto import inference_pb2 as pb


@dataclass(frozen=True)
class Keys:
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for flag, key in (("--api-key", self.api_key), ("--admin-key", self.admin_key)):
            if key is not None and not (key and all("!" <= character <= "~" for character in key)):
                raise StartError(f"{flag} must be printable ASCII with no spaces, and not empty")

    def require_user(self, authorization: str) -> None:
        """`authorization` is the header's value. The admin key opens what the API key opens."""
        if self.api_key and not (_shows(authorization, self.api_key) or _shows(authorization, self.admin_key)):
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            raise RequestError(message, code=pb.ERROR_CODE_UNAUTHENTICATED)

    def require_admin(self, authorization: str, call: str) -> None:
        if not self.admin_key:
            message = f"{call} is an admin call, and admin calls are off without --admin-key"
            raise RequestError(message, call, pb.ERROR_CODE_FORBIDDEN)
        if not _shows(authorization, self.admin_key):
            raise RequestError(f"{call} needs the admin key", call, pb.ERROR_CODE_FORBIDDEN)


def bearer_metadata(key: str | None) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {key}"),) if key else ()


def _shows(authorization: str, key: str | None) -> bool:
    scheme, _, token = authorization.partition(" ")
    return key is not None and scheme.lower() == "bearer" and hmac.compare_digest(token.strip().encode(), key.encode())
