"""`baton doctor`."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import click
from click.core import ParameterSource

from baton.cli.doctor_network import check_cluster, check_etcd, check_ports, has_gateway
from baton.cli.findings import Finding
from baton.cli.flag_checks import check_flags
from baton.cli.options import ListsCommand, options_of, variable_name
from baton.cli.remote import server_url
from baton.cluster.errors import StartError
from baton.cluster.settings import Settings

PARAMETERS = [
    click.Argument(["model"], metavar="[MODEL]", required=False, envvar=variable_name("model")),
    *(option for option in options_of("status") if option.name in ("url", "json")),
    *options_of("up"),
]


@click.command(cls=ListsCommand, params=PARAMETERS)
@click.pass_context
def doctor(context: click.Context, model: str | None, **flags: Any) -> None:
    """Check that `baton up MODEL` could start here with the same flags, and say what to fix.

    With --url, check a running cluster instead of the ports; with --admin-key too, the bandwidth between its nodes.
    It contacts only what the flags and MODEL name, and exits with 1 if it finds a fault.
    """
    settings = Settings(model=model or "", **flags)
    names_port = context.get_parameter_source("port") is not ParameterSource.DEFAULT
    if not (settings.url or model) and names_port and settings.port and has_gateway(settings):
        settings = replace(settings, url=server_url(settings))  # as `baton status --port` finds a cluster
    findings = []
    for finding in _examine(settings):
        findings.append(finding)
        if not settings.json:
            click.echo(f"{finding.status:<8} {finding.check:<10} {finding.detail}")
            if finding.fix:
                click.echo(f"{'':<19} -> {finding.fix}")
    faults = sum(finding.status == "fault" for finding in findings)
    if settings.json:
        click.echo(json.dumps({"ok": not faults, "checks": [finding._asdict() for finding in findings]}, indent=2))
    else:
        click.echo(f"\n{faults or 'No'} fault{'' if faults == 1 else 's'} found.")
    context.exit(1 if faults else 0)


def _examine(settings: Settings) -> Iterator[Finding]:
    from baton.bootstrap.choice import choose_transports  # these import torch
    from baton.cli.doctor_machine import check_machine

    try:
        check_flags("up", settings)
        choose_transports(settings)
    except StartError as error:
        yield Finding("flags", "fault", str(error), "Correct that flag, and run the doctor again for the rest.")
        return
    yield from check_machine(settings)
    yield from check_ports(settings)
    yield from check_etcd(settings)
    yield from check_cluster(settings)
