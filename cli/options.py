"""Click options, derived from the table of settings. A flag beats a variable, which beats a --config file."""

import json
import math
import re
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click

from baton.cluster.errors import StartError
from baton.cluster.settings import Settings

CONFIG_VERSION = "1"
MAX_CONFIG_BYTES = 1 << 20
# The settings whose value is JSON, which a file may give as a mapping.
JSON_SETTINGS = ("json_model_override_args", "preferred_sampling_params")
# The settings that take several words. They are kept as a JSON list.
LIST_SETTINGS = ("lora_paths", "lora_target_modules")


class _Number(click.FloatRange):
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail(f"{value!r} is not a number.", param, ctx)
        return number


class _Integer(click.IntRange):
    name = "integer"


class _Choice(click.Choice[str]):
    """Takes any letter case, dashes for underscores, and the other names in `aliases`."""

    def __init__(self, choices: tuple[str, ...], aliases: dict[str, str]) -> None:
        super().__init__(choices)
        self._names = {choice: choice for choice in choices} | aliases

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return super().convert(self._names.get(str(value).lower().replace("-", "_"), value), param, ctx)


class ListsCommand(click.Command):
    """Gives a flag of LIST_SETTINGS every word up to the next flag, as SGLang does. Repeating the flag adds to it."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        flags = {flag_name(name) for name in LIST_SETTINGS}
        lists: dict[str, list[str]] = {}
        others: list[str] = []
        words = others
        for arg in args:
            flag, equals, value = arg.partition("=")
            if flag in flags:
                words = lists.setdefault(flag, [])
                if equals:
                    words.append(value)
                    words = others
                continue
            words = others if arg.startswith("-") else words
            words.append(arg)
        joined = [f"{flag}={own[0] if len(own) == 1 else json.dumps(own)}" for flag, own in lists.items()]
        return super().parse_args(ctx, joined + others)


def flags_of(command: str) -> list[Field[Any]]:
    return [field for field in fields(Settings) if command in field.metadata.get("commands", ())]


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def variable_name(setting: str) -> str:
    return "BATON_" + setting.upper()


def options_of(command: str) -> list[click.Parameter]:
    config = click.Option(
        ["--config"],
        metavar="FILE",
        help="A YAML or JSON file of flags.",
        envvar=variable_name("config"),
        show_envvar=True,
        is_eager=True,
        expose_value=False,
        callback=_use_config,
    )
    return [*(_option(field) for field in flags_of(command)), config]


def _option(field: Field[Any]) -> click.Option:
    return click.Option(
        [flag_name(field.name)],
        type=_click_type(field),
        is_flag=field.type is bool,
        default=field.default,
        show_default=True,
        help=field.metadata["help"],
        envvar=variable_name(field.name),
        show_envvar=True,
    )


def _click_type(field: Field[Any]) -> click.ParamType[Any]:
    if get_origin(field.type) is Literal:
        return _Choice(get_args(field.type), field.metadata.get("aliases", {}))
    kind = (get_args(field.type) or [field.type])[0]  # T, or T | None
    bounds = field.metadata.get("min"), field.metadata.get("max")
    types: dict[Any, Any] = {bool: click.BOOL, str: click.STRING, int: _Integer(*bounds), float: _Number(*bounds)}
    return types[kind]


def _use_config(ctx: click.Context, _: click.Parameter, path: str | None) -> None:
    if path is not None:
        ctx.default_map = read_config(Path(path))


def read_config(path: Path) -> dict[str, Any]:
    """Checks every key and value, whichever command takes it, since one file may serve them all."""
    known = {field.name: field for field in fields(Settings)}
    values, seen = {}, set()
    for key, value in _read_entries(path):
        name = key.replace("-", "_")
        if name not in known and name != "version":
            raise StartError(f"{path}: unknown key {key!r}")
        if name in seen:
            raise StartError(f"{path}: the key {key!r} is given twice")
        seen.add(name)
        if value is None:
            continue
        if name == "lora_paths" and isinstance(value, dict):
            value = [f"{adapter}={folder}" for adapter, folder in value.items()]
        if (isinstance(value, list) and name not in LIST_SETTINGS) or (
            isinstance(value, dict) and name not in JSON_SETTINGS
        ):
            raise StartError(f"{path}: {key} must be a single value")
        try:
            text = value if isinstance(value, str) else json.dumps(value)
            if name != "version":
                values[name] = _click_type(known[name]).convert(text, None, None)
            elif text != CONFIG_VERSION:
                raise StartError(f"{path}: version must be {CONFIG_VERSION}, not {text!r}")
        except (click.BadParameter, TypeError, ValueError) as error:
            raise StartError(f"{path}: bad value for {key}: {error}") from error
    return values


def _read_entries(path: Path) -> list[tuple[str, Any]]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise StartError(f"cannot read --config {path}: {error.strerror}") from error
    if len(content) > MAX_CONFIG_BYTES:
        raise StartError(f"{path} is larger than {MAX_CONFIG_BYTES} bytes")
    try:
        document = json.loads(content)  # PyYAML refuses some JSON, such as any that is indented with tabs
    except (ValueError, RecursionError):
        document = None
    return list(document.items()) if isinstance(document, dict) else _yaml_entries(path, content)


def _yaml_entries(path: Path, content: bytes) -> list[tuple[str, Any]]:
    """Scalars stay as they were written, or `revision: 1.10` would become 1.1 and `cluster: no` False."""
    import yaml

    class Loader(yaml.SafeLoader):
        """Also reads 1e-6 as a number, as JSON and YAML 1.2 do."""

    Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"-?\d+(\.\d*)?[eE][-+]?\d+$"), "-0123456789")

    def value_of(node: yaml.Node) -> Any:
        written = isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null")
        return node.value if written else loader.construct_document(node)

    try:
        loader = Loader(content)
        root = loader.get_single_node()
        if root is None or root.tag.endswith(":null"):
            return []
        if not isinstance(root, yaml.MappingNode):
            raise StartError(f"{path} must be a mapping of flags to values")
        return [(str(value_of(key)), value_of(value)) for key, value in root.value]
    except yaml.MarkedYAMLError as error:  # its own text quotes the file, which may hold a secret
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise StartError(f"{path}, line {line}: not valid YAML: {error.problem}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise StartError(f"{path} is not valid YAML, or is nested too deeply") from error
