"""How the client commands reach a server, with one clear line for each way in which that fails."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click
import httpx

from baton.cluster.addresses import WILDCARD_HOSTS, join_address
from baton.cluster.keys import Keys, bearer_metadata
from baton.cluster.settings import Settings

TIMEOUT_S = 15.0


def server_url(settings: Settings) -> str:
    """The server's root, even if given OpenAI's base URL."""
    host = "127.0.0.1" if settings.host in WILDCARD_HOSTS else settings.host
    url = settings.url or join_address(host, settings.port)
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")


@contextmanager
def connect(url: str, api_key: str | None) -> Iterator[httpx.Client]:
    Keys(api_key)  # or httpx would quote a malformed key in its error
    headers, trusted = bearer_metadata(api_key), ssl.create_default_context()  # which honours SSL_CERT_FILE
    try:
        with httpx.Client(base_url=url, headers=headers, verify=trusted, timeout=TIMEOUT_S, trust_env=False) as http:
            yield http
    except (httpx.InvalidURL, httpx.UnsupportedProtocol, UnicodeError) as error:
        raise click.ClickException(f"{url!r} is not an HTTP URL: {error}") from error
    except (httpx.ConnectError, httpx.TimeoutException) as error:
        raise click.ClickException(f"nothing answers at {url} ({error}); `baton up MODEL` starts a cluster") from error
    except httpx.HTTPError as error:
        raise click.ClickException(f"the connection to {url} broke: {error}") from error


def check(response: httpx.Response) -> None:
    if response.is_success:
        return
    response.read()
    try:
        reason = response.json()["error"]["message"]
    except (ValueError, LookupError, TypeError):
        reason = response.reason_phrase
    raise click.ClickException(f"{response.url} answered {response.status_code}: {reason}")


def get_json(http: httpx.Client, path: str, key: str) -> dict[str, Any]:
    """`key` tells the expected answer from that of some other service on the port."""
    response = http.get(path)
    check(response)
    try:
        answer = response.json()
        answer[key]
    except (ValueError, LookupError, TypeError) as error:
        raise click.ClickException(f"{response.url} did not answer with JSON that holds {key!r}") from error
    return answer
