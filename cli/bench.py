"""`baton bench`."""

import json
import re
import secrets
from typing import Any

import click
import httpx
import uvloop

from baton.bench.load import Load, Workload, open_session
from baton.bench.measure import Measurement, measure
from baton.bench.report import Report
from baton.bench.step_limit import LimitUnavailable, measure_step_limit
from baton.cli.chaos import chaos, overload
from baton.cli.options import flag_name, options_of
from baton.cli.remote import connect, get_json, server_url
from baton.cluster.settings import Settings

MAX_CONCURRENCY = 10_000
# For a server that does not give its vocabulary's size.
SAFE_VOCAB_SIZE = 1000


@click.group(commands=[chaos, overload], params=options_of("bench"), invoke_without_command=True)
@click.pass_context
def bench(context: click.Context, /, **flags: Any) -> None:
    """Measure a running cluster, or any server with OpenAI's /v1/completions.

    Sends waves of random prompts, and prints latency and throughput beside the memory-bandwidth limit of a decode step.
    Exits with 1 if a request failed.
    """
    if command := context.invoked_subcommand:
        for name in flags:
            if context.get_parameter_source(name) == click.core.ParameterSource.COMMANDLINE:
                raise click.UsageError(f"{flag_name(name)} comes before {command}, whose flags go after its name")
        return
    settings = Settings(**flags)
    concurrencies, url = _concurrencies(settings.concurrency), server_url(settings)
    with connect(url, settings.api_key) as http:
        workload = _workload(settings, get_json(http, "/v1/models", "data")["data"])
        server_info = _server_info(http)
    measurements = uvloop.run(_run(url, workload, concurrencies, settings.waves, settings.api_key))
    try:  # after the load, so that neither disturbs the other
        report = Report(workload, measurements, measure_step_limit(server_info), None)
    except LimitUnavailable as reason:
        report = Report(workload, measurements, None, str(reason))
    click.echo(json.dumps(report.to_json(), indent=2) if settings.json else report.to_text())
    if any(each.failures for each in measurements):
        context.exit(1)


async def _run(
    url: str, workload: Workload, concurrencies: list[int], waves: int, api_key: str | None
) -> list[Measurement]:
    async with open_session(api_key) as session:
        load = Load(session, url, workload)
        if error := (await load.warm_up()).error:
            raise click.ClickException(f"the first request failed: {error}")
        measurements = []
        for concurrency in concurrencies:
            measurements.append(measure(await load.waves(concurrency, waves)))
            click.echo(f"concurrency {concurrency} took {measurements[-1].duration_s:.1f} s", err=True)
        return measurements


def _concurrencies(text: str) -> list[int]:
    numbers = [int(each) if re.fullmatch(r"\s*[0-9]{1,9}\s*", each) else 0 for each in text.split(",")]
    if not all(1 <= number <= MAX_CONCURRENCY for number in numbers):
        raise click.UsageError(f"--concurrency takes numbers from 1 to {MAX_CONCURRENCY} with commas, not {text!r}")
    return numbers


def _workload(settings: Settings, models: list[dict[str, Any]]) -> Workload:
    model = next((each for each in models if settings.served_model_name in (None, each["id"])), None)
    if model is None:
        raise click.ClickException(f"the server does not list {settings.served_model_name or 'any model'}")
    return Workload(
        model=model["id"],
        vocab_size=model.get("vocab_size") or SAFE_VOCAB_SIZE,
        input_len=settings.input_len,
        output_len=settings.output_len,
        temperature=settings.temperature or 0.0,
        # With a fixed default, a second run would find its prompts in the cache.
        seed=secrets.randbelow(2**32) if settings.seed is None else settings.seed,
    )


def _server_info(http: httpx.Client) -> Any:
    try:
        return http.get("/get_server_info").json()
    except ValueError:
        return None
