"""`baton chat`."""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import click
import httpx

from baton.cli.options import options_of
from baton.cli.remote import TIMEOUT_S, check, connect, get_json, server_url
from baton.cluster.settings import Settings

# A model's output must not steer the terminal.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@click.command(params=options_of("chat"))
@click.argument("message", required=False)
def chat(message: str | None, **flags: Any) -> None:
    """Talk to a running cluster.

    Answers MESSAGE, or else all that is piped in, and exits. At a terminal it holds a conversation, until Ctrl-D.
    """
    settings = Settings(**flags)
    history = [{"role": "system", "content": settings.system}] if settings.system else []
    options = {
        "model": settings.served_model_name,
        "max_tokens": settings.max_tokens,
        "temperature": settings.temperature,
        "seed": settings.seed,
        "stream": True,
    }
    with connect(server_url(settings), settings.api_key) as http:
        get_json(http, "/v1/models", "data")  # fail before the user has typed
        for text in _turns(message):
            history.append({"role": "user", "content": text})
            pieces = []
            try:
                for piece in _reply(http, {**options, "messages": history}):
                    pieces.append(piece)
                    click.echo(CONTROL_CHARACTERS.sub("", piece) if sys.stdout.isatty() else piece, nl=False)
            finally:
                if pieces:
                    click.echo()
            history.append({"role": "assistant", "content": "".join(pieces)})


def _turns(message: str | None) -> Iterator[str]:
    if message is not None or not sys.stdin.isatty():
        text = sys.stdin.buffer.read().decode(errors="replace").strip() if message is None else message
        if not text:
            raise click.ClickException("the message is empty")
        yield text
        return
    while True:
        try:
            if text := input("> ").strip():
                yield text
        except EOFError:
            click.echo()
            return


def _reply(http: httpx.Client, body: dict[str, Any]) -> Iterator[str]:
    timeout = httpx.Timeout(TIMEOUT_S, read=None)
    headers = {"content-type": "application/json"}
    with http.stream("POST", "/v1/chat/completions", content=json.dumps(body), headers=headers, timeout=timeout) as got:
        check(got)
        # iter_lines would also split at U+2028 and the like, which JSON strings may hold.
        pending = b""
        for data in got.iter_bytes():
            *lines, pending = (pending + data).split(b"\n")
            for line in lines:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    if "error" in chunk:
                        raise click.ClickException(chunk["error"]["message"])
                    yield from filter(None, (choice["delta"].get("content") for choice in chunk["choices"]))
