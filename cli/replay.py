"""`baton replay`."""

import asyncio
import json
import math
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import click
import msgspec
from tqdm import tqdm

from baton.bench.replay.cases import Case, plan_cases
from baton.bench.replay.comparing import Difference
from baton.bench.replay.reading import read_dumps
from baton.bench.replay.sending import Replay, Result, Verdict
from baton.cli.options import options_of
from baton.cli.remote import connect, get_json, server_url
from baton.cluster.errors import StartError
from baton.cluster.settings import Settings

# A script can tell trouble from a difference, as with diff.
TROUBLE = 2
LATE_S = 1.0
UNITS = {"output_ids": "token", "text": "character", "result": "number"}


class _Trouble(click.ClickException):
    exit_code = TROUBLE


@click.command(params=options_of("status"))
@click.argument("dumps", metavar="FILE|FOLDER...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--speed",
    type=click.FloatRange(min=0),
    default=1.0,
    show_default=True,
    help="Send this many times as fast as recorded; 0 sends without waiting.",
)
@click.option(
    "--max-concurrency", type=click.IntRange(min=1), default=512, show_default=True, help="Most requests open at once."
)
def replay(dumps: tuple[Path, ...], speed: float, max_concurrency: int, **flags: Any) -> None:
    """Send the requests of dumps to a running cluster with their timing, and say which answers differ.

    Exits with 1 if an answer differs or a request fails, and with 2 if nothing could be replayed.
    """
    if math.isnan(speed):
        raise click.BadParameter("nan is not a number.", param_hint="--speed")
    settings = Settings(**flags)
    url = server_url(settings)
    try:
        cases = _read_cases(dumps)
        with connect(url, settings.api_key) as http:
            get_json(http, "/cluster", "nodes")
    except (StartError, click.ClickException) as error:
        raise _Trouble(str(error)) from None
    arrivals = [case.record.arrived_at for case in cases if not case.skipped]
    span_s = (arrivals[-1] - arrivals[0]) / speed if speed and arrivals else 0
    _note(f"Replaying {len(cases)} requests to {url}, over {span_s:.1f} s.")
    with tqdm(total=len(cases), unit="request", leave=False, mininterval=0.2 if sys.stderr.isatty() else 10) as bar:

        def on_result(result: Result) -> None:
            bar.update()
            for line in () if settings.json else _describe(result):
                bar.write(line)

        sender = Replay(cases, speed, max_concurrency, on_result)
        results = asyncio.run(sender.run(url, settings.api_key))
    if sender.late_s > LATE_S:
        _note(f"Requests were sent up to {sender.late_s:.1f} s late; see --max-concurrency.")
    click.get_current_context().exit(_summarise(results, sender.late_s, settings.json))


def _read_cases(dumps: tuple[Path, ...]) -> list[Case]:
    cases = plan_cases(read_dumps(dumps, _note))
    if not cases:
        raise StartError("there is no request to replay: the dump holds none")
    return cases


def _summarise(results: list[Result], late_s: float, as_json: bool) -> int:
    counts = dict.fromkeys(get_args(Verdict), 0) | Counter(result.verdict for result in results)
    if as_json:
        report = {"requests": len(results), **counts, "late_s": round(late_s, 3), "results": results}
        click.echo(json.dumps(msgspec.to_builtins(report), indent=2))
    else:
        others = Counter((each.verdict, each.reason) for each in results if each.verdict in ("uncompared", "skipped"))
        for (verdict, reason), count in others.items():
            click.echo(f"{count} {verdict}: {_printable(reason)}")
        shown = (f"{count} {name}" for name, count in counts.items() if count or name in ("same", "different"))
        click.echo(f"{len(results)} requests: {', '.join(shown)}")
    return TROUBLE if counts["skipped"] == len(results) else int(counts["different"] + counts["failed"] > 0)


def _describe(result: Result) -> Iterator[str]:
    rid = _printable(result.rid)
    if result.verdict == "failed":
        yield f"{rid} failed: {_printable(result.reason)}"
    for difference in result.differences:
        yield f"{rid} differs in choice {difference.choice}, {_place(difference)}"
        if difference.recorded_text != difference.replayed_text:
            yield f"  recorded {difference.recorded_text!r}\n  replayed {difference.replayed_text!r}"


def _place(difference: Difference) -> str:
    place = f"at {UNITS[difference.field]} {difference.position}" if difference.field in UNITS else "in how it ends"
    then, now = ("the end" if value is None else repr(value) for value in (difference.recorded, difference.replayed))
    return f"{place}: {then} became {now}"


def _printable(text: str) -> str:
    """A caller chose it, and it must not steer the terminal."""
    return text if text.isprintable() else repr(text)


def _note(text: str) -> None:
    click.echo(text, err=True)
