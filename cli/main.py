"""The `baton` command. Whatever is slow to import is imported by the command that needs it."""

import contextlib
import importlib
import logging
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import click
from click.core import ParameterSource

from baton import __version__
from baton.cli.last_words import take_reporter
from baton.cli.options import ListsCommand, flags_of, options_of, variable_name
from baton.cluster.errors import StartError
from baton.cluster.logs import setup_logging
from baton.cluster.process import follow_parent
from baton.cluster.settings import Settings

SERVERS = {
    "up": "Start and supervise a whole local cluster.",
    "gateway": "Start a gateway, which serves HTTP.",
    "router": "Start a router, which serves gRPC and places requests.",
    "prefill": "Start a prefill node, which computes prompts.",
    "decode": "Start a decode node, which generates tokens.",
}
# Each is the click command NAME in the module baton.cli.NAME.
CLIENTS = {
    "status": "Show a running cluster.",
    "chat": "Talk to a running cluster.",
    "bench": "Measure a running cluster.",
    "replay": "Send dumped requests again, and say which answers differ.",
    "plan": "Say how many nodes a trace needs, by simulation.",
    "doctor": "Check this machine or a running cluster, and say what to fix.",
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*SERVERS, *CLIENTS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in CLIENTS:
            return getattr(importlib.import_module(f"baton.cli.{cmd_name}"), cmd_name)
        return server_command(cmd_name) if cmd_name in SERVERS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list((SERVERS | CLIENTS).items()))


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, message="baton %(version)s")
def baton() -> None:
    """An LLM serving cluster with separate prefill and decode nodes."""


def server_command(name: str) -> click.Command:
    params, text = options_of(name), SERVERS[name]
    if name != "gateway":
        params.append(click.Argument(["model"], metavar="MODEL", required=False, envvar=variable_name("model")))
        text += "\n\nMODEL is a folder or a Hugging Face name."
    if name == "up":  # for scripts/up, which cannot tell whether its arguments, or a file, name a model
        params.append(click.Option(["--default-model"], hidden=True))
    return ListsCommand(name, params=params, help=text, callback=partial(_serve, name))


def _serve(command: str, model: str | None = None, default_model: str | None = None, **flags: Any) -> None:
    settings = Settings(model=model or default_model or "", **flags)
    setup_logging(command, settings.log_level, settings.log_format)
    _check(command, settings)
    if command != "gateway":
        from baton.cli.hub import resolve_model, with_draft_folder

        with_weights = command != "router" and settings.load_format != "dummy"
        settings = with_draft_folder(settings, with_weights)  # first, so that a wrong name wastes no long download
        vet = partial(_check_architecture, settings)
        folder = resolve_model(settings.model, settings.revision, with_weights, vet, settings.is_embedding)
        name = settings.served_model_name or settings.model
        settings = replace(settings, model=str(folder), revision=None, served_model_name=name)
        if settings.deterministic and (settings.prefill_tp_size or settings.decode_tp_size):
            vet(folder)  # no node knows the other role's size
    if command == "up":
        importlib.import_module("baton.cli.up").up(settings)
    elif command in ("gateway", "router"):
        importlib.import_module(f"baton.{command}.server").serve(settings)
    else:
        _serve_node(command, settings)


def _serve_node(command: str, settings: Settings) -> None:
    from baton.cli.affinity import own_cores, running_on
    from baton.cli.sizing import devices_of, size_nodes, this_machine
    from baton.node.server import serve
    from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL

    alone = replace(settings, prefill=0, decode=1)
    devices = [] if settings.no_cpu_affinity else devices_of(size_nodes(alone, this_machine(settings.device))[0])
    with own_cores(devices, ranks=[len(devices)]) as layout, running_on(layout.nodes[0] if layout.nodes else ()):
        if layout.summary:
            logging.getLogger(__name__).info("%s", layout.summary)
        serve(settings, ROLE_PREFILL if command == "prefill" else ROLE_DECODE)


def _check_architecture(settings: Settings, folder: Path) -> None:
    from baton.cli.sizing import tp_sizes
    from baton.engine.planning import check_architecture

    for tp_size in tp_sizes(settings):
        check_architecture(replace(settings, model=str(folder), tp_size=tp_size))


def _check(command: str, settings: Settings) -> None:
    """Refuses what would otherwise fail only after a download or a model load."""
    from baton.cli.flag_checks import check_flags
    from baton.cluster.addresses import listen
    from baton.cluster.secret import cluster_secret

    if command != "gateway" and not settings.model:
        raise StartError(f"baton {command} needs a MODEL: a folder or a Hugging Face name")
    if command not in ("up", "gateway"):
        cluster_secret(settings)
    check_flags(command, settings)
    # A variable or a file may be meant for the nodes.
    source = click.get_current_context().get_parameter_source("itl_target")
    if command == "router" and source is ParameterSource.COMMANDLINE and not settings.auto_roles:
        raise StartError("a router uses --itl-target only with --auto-roles; give it to the nodes to pace their steps")
    with contextlib.ExitStack() as listeners:
        for field in flags_of(command):
            if field.name == "port" or field.name.endswith("_port"):
                listeners.enter_context(listen(settings.host, getattr(settings, field.name)))


def main() -> NoReturn:
    follow_parent()
    report = take_reporter()
    try:
        status = _run()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = error.exit_code
    except click.ClickException as error:
        report(error.format_message())
        status = error.exit_code
    except StartError as error:
        report(str(error))
        status = 1
    except click.Abort:
        status = 130
    sys.exit(status)


def _run() -> int:
    try:
        return baton.main(prog_name="baton", standalone_mode=False) or 0
    except ExceptionGroup as group:  # raised inside a task group
        error: Exception | None = group.subgroup(StartError)
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise (error or group) from None
