"""The hosts from which the operator lets media be fetched, and the fetch."""

import re
import string
from urllib.parse import quote, urljoin, urlsplit

from baton.cluster.errors import StartError
from baton.router.media.processor import BadFile

DEFAULT_PORTS = {"http": 80, "https": 443}
REDIRECTS = (301, 302, 303, 307, 308)
MAX_REDIRECTS = 5
MAX_URL_CHARACTERS = 8192
# Plain enough that no two parsers find different hosts in it: no user, no backslash, no escape.
AUTHORITY = r"(?:[a-z0-9_.-]+|\[[0-9a-f:.]+\])(?::[0-9]{1,5})?"
URL = re.compile(rf"https?://{AUTHORITY}(?:[/?#][^\x00-\x1f]*)?", re.ASCII | re.IGNORECASE)


class Hosts:
    def __init__(self, listed: str | None) -> None:
        # With no port, a host is listed for HTTP's and HTTPS's own.
        self._listed: set[tuple[str, int | None]] = set()
        for entry in (listed or "").replace(",", " ").split():
            place = _place(f"http://{entry}") if re.fullmatch(AUTHORITY, entry, re.ASCII | re.IGNORECASE) else None
            if place is None:
                raise StartError(f"--media-hosts takes HOST or HOST:PORT, with no scheme or wildcard, not {entry!r}")
            self._listed.add(place[1:])

    def check(self, url: str, verb: str = "is at") -> None:
        """A refusal never quotes more than the host, since the rest may hold a key."""
        if (place := _place(url)) is None:
            raise BadFile(f"{verb} no valid http or https URL, of at most {MAX_URL_CHARACTERS} characters and no user")
        scheme, host, port = place
        port = DEFAULT_PORTS[scheme] if port is None else port
        if not ((host, port) in self._listed or (port == DEFAULT_PORTS[scheme] and (host, None) in self._listed)):
            raise BadFile(f"{verb} {host[:255]} on port {port}, which is not among --media-hosts; send the file itself")

    async def fetch(self, url: str, max_bytes: int) -> bytes:
        """Stops reading once it has more than `max_bytes`. The caller bounds the time."""
        import aiohttp  # slow to import, and most routers never fetch
        import yarl

        self.check(url)
        headers = {"Accept-Encoding": "identity"}
        async with aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout()) as session:
            try:
                for _ in range(MAX_REDIRECTS + 1):
                    # A signed URL must keep its escapes as they are.
                    exact = yarl.URL(quote(url, safe=string.punctuation), encoded=True)
                    async with session.get(exact, allow_redirects=False, auto_decompress=False) as response:
                        if response.status in REDIRECTS:
                            url = urljoin(url, response.headers.get("Location", ""))
                            self.check(url, "redirects to")
                            continue
                        if response.status != 200:
                            raise BadFile(f"could not be fetched: its host answered {response.status}")
                        data = bytearray()
                        while len(data) <= max_bytes and (chunk := await response.content.readany()):
                            data += chunk
                        return bytes(data)
            except (aiohttp.ClientError, ValueError) as error:
                raise BadFile(f"could not be fetched: {type(error).__name__}") from None
        raise BadFile(f"redirects more than {MAX_REDIRECTS} times")


def _place(url: str) -> tuple[str, str, int | None] | None:
    """The scheme, host and port."""
    if len(url) > MAX_URL_CHARACTERS or not URL.fullmatch(url):
        return None
    try:
        parts = urlsplit(url)
        return parts.scheme, parts.hostname or "", parts.port
    except ValueError:
        return None
