"""Flags, variables, config files and MODEL, and the one line that each mistake gets."""

import http.server
import json
import os
import re
import socket
import subprocess
import sys
import threading
from dataclasses import fields
from pathlib import Path

import pytest

from baton import __version__
from baton.cli.hub import resolve_model, with_draft_folder
from baton.cli.main import server_command
from baton.cli.options import flag_name, read_config
from baton.cli.up import command_line
from baton.cluster.errors import StartError
from baton.cluster.settings import Settings
from tests.running import BATON


def parse(command, *args):
    return server_command(command).make_context(command, list(args)).params


def run_baton(*args, **env):
    return subprocess.run([*BATON, *args], env=os.environ | env, capture_output=True, text=True)


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch):
    (tmp_path / "baton.yaml").write_text("model: m\nprefill: 2\ndecode: 2\nrouters: 2\ndeterministic: true")
    monkeypatch.setenv("BATON_CONFIG", str(tmp_path / "baton.yaml"))
    for name, value in {"PREFILL": "3", "DECODE": "3", "DETERMINISTIC": "false"}.items():
        monkeypatch.setenv(f"BATON_{name}", value)
    values = parse("up", "--prefill=4")
    assert [values[name] for name in ("model", "prefill", "decode", "routers", "deterministic")] == [
        "m",
        4,
        3,
        2,
        False,
    ]
    assert "prefill" not in parse("gateway")


def test_a_choice_may_be_spelt_with_dashes():
    assert parse("router", "m", "--routing-policy=round-robin")["routing_policy"] == "round_robin"


def test_sglangs_names_of_drafters_are_taken():
    names = {"NGRAM": "ngram", "STANDALONE": "draft", "EAGLE": "eagle", "EAGLE3": "eagle", "NEXTN": "mtp"}
    for theirs, ours in names.items():
        assert parse("up", "m", f"--speculative-algorithm={theirs}")["speculative_algorithm"] == ours


@pytest.mark.parametrize(
    "text",
    [
        "version: 1\nkv-tokens: 64\nno_restart: yes\nport:\nrevision: 1.10\njson-model-override-args: {eps: 1e-6}",
        '\ufeff{\r\n\t"kv_tokens": 64, "no-restart": true, "port": null, "revision": "1.10",'
        '\t"json_model_override_args": {"eps": 1e-6}}',
    ],
)
def test_yaml_and_json_files_read_alike(tmp_path, text):
    (tmp_path / "file").write_text(text)
    expected = {"kv_tokens": 64, "no_restart": True, "revision": "1.10", "json_model_override_args": '{"eps": 1e-06}'}
    assert read_config(tmp_path / "file") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prot: 1", "unknown key 'prot'"),
        ("port: 1.5", "bad value for port"),
        ('{"port": true}', "bad value for port"),
        ("node-wait-timeout: nan", "bad value for node-wait-timeout"),
        ("dtype: int3", "bad value for dtype"),
        ("host: [a, b]", "host must be a single value"),
        ("kv-tokens: 1\nkv_tokens: 2", "given twice"),
        ("version: 2", "version must be 1"),
        ("- port", "must be a mapping"),
        ("port: 1\netcd-password: 'sesame", "line 2: not valid YAML"),
        pytest.param("- " * 5000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_file_is_refused_by_key(tmp_path, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(StartError, match=message) as refusal:
        read_config(tmp_path / "file")
    assert "sesame" not in str(refusal.value)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["up"], "needs a MODEL"),
        (["up", "m", "--prefill=0", "--local-prefill=never"], "no node would compute a prompt"),
        (["up", "m", "--decode=0", "--prefill=0"], "there would be no node"),
        (["up", "m", "--auto-roles"], "--auto-roles needs --ttft-target and --itl-target"),
        (["router", "m", "--ttft-target=900"], "--ttft-target needs --auto-roles"),
        (["router", "m", "--itl-target=20"], "--itl-target only with --auto-roles"),
        (["up", "m", "--auto-roles", "--ttft-target=900", "--itl-target=20", "--decode=0"], "with --decode 0"),
        (["decode", "./missing"], "neither a folder nor a Hugging Face name"),
        (["decode", "nobody/nothing"], "'nobody/nothing' is not a folder or in the cache"),
        (["decode", ".", "--revision=v1"], "--revision is for Hugging Face names"),
    ],
)
def test_a_mistake_gets_one_line(args, message):
    result = run_baton(*args, HF_HUB_OFFLINE="1")
    assert result.returncode and message in result.stderr and result.stderr.count("\n") == 1


class NoSuchModel(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()


def test_a_hub_that_lacks_the_model_gets_one_line(tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), NoSuchModel) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        [line] = run_baton("decode", "nobody/nothing", **env).stderr.splitlines()
        hub.shutdown()
    assert "no such model" in line


def test_a_hub_that_is_out_of_reach_is_named_as_the_cause(monkeypatch):
    from huggingface_hub.utils import httpx

    def refuse(name, revision):
        raise httpx.ConnectError("connection refused")

    monkeypatch.setattr("huggingface_hub.list_repo_files", refuse)
    with pytest.raises(StartError, match="cannot be downloaded: connection refused"):
        resolve_model("nobody/nothing", None, with_weights=True)


def test_a_busy_port_is_reported_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run_baton("up", "./missing", "--port=0", f"--grpc-port={port}")
    assert result.returncode == 1
    assert result.stderr == f"baton: cannot listen on 127.0.0.1:{port}: Address already in use\n"


def test_the_version_is_printed():
    assert run_baton("--version").stdout == f"baton {__version__}\n"


def test_help_the_supervisor_and_the_gateway_do_not_import_torch():
    program = "import sys, baton.cli.main as cli, baton.cli.up, baton.gateway.server\n"
    program += "cli.baton.main(['--help'], standalone_mode=False); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-P", "-c", program], check=True, capture_output=True)


def test_a_part_gets_the_supervisors_settings_and_its_secrets_by_environment(monkeypatch):
    monkeypatch.setenv("BATON_KV_TOKENS", "7")
    monkeypatch.setenv("BATON_CONFIG", "up.yaml")
    settings = Settings(model="/m", etcd_password="sesame", deterministic=True, threads=1, mem_fraction_static=0.1)
    argv, env = command_line("decode", settings)
    assert "sesame" not in " ".join(argv)
    monkeypatch.setattr(os, "environ", env)
    assert Settings(**parse("decode", *argv[argv.index("decode") + 1 :])) == settings


def test_only_the_needed_files_are_downloaded_and_a_cached_model_asks_for_nothing(tmp_path, monkeypatch):
    import huggingface_hub as hub

    small, shards = (
        ["config.json", "generation_config.json", "tokenizer.json"],
        ["model-1.safetensors", "model-2.safetensors"],
    )
    extras = ["consolidated.safetensors", "onnx/model.onnx", "original/tokenizer.model", "pytorch_model.bin"]

    def download(name, file, revision):
        (tmp_path / file).write_text(json.dumps({"weight_map": dict(zip("ab", shards, strict=True))}))
        return tmp_path / file

    def cached(name, file, revision):
        return str(tmp_path / file) if (tmp_path / file).exists() else None

    index = "model.safetensors.index.json"
    monkeypatch.setattr(hub, "list_repo_files", lambda name, revision: [*small, *shards, *extras, index])
    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr(hub, "try_to_load_from_cache", cached)
    for file in ("config.json", "tokenizer.json"):  # as loading only the tokenizer leaves a cache
        download("some/model", file, None)
    assert sorted(os.listdir(resolve_model("some/model", None, with_weights=False))) == small
    with pytest.raises(ZeroDivisionError):
        resolve_model("some/model", None, with_weights=True, vet=lambda folder: 1 / 0)
    assert sorted(os.listdir(tmp_path)) == small
    assert set(os.listdir(resolve_model("some/model", None, with_weights=True))) == {*small, *shards, index}
    monkeypatch.setattr(hub, "list_repo_files", None)
    assert resolve_model("some/model", None, with_weights=True) == tmp_path
    drafting = with_draft_folder(Settings(speculative_draft_model_path="some/model"), with_weights=True)
    assert drafting.speculative_draft_model_path == str(tmp_path)
    with pytest.raises(StartError, match=r"--speculative-draft-model-path: model '\./missing' is neither"):
        with_draft_folder(Settings(speculative_draft_model_path="./missing"), with_weights=True)


def test_the_manual_names_every_flag():
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    flags = {flag_name(field.name) for field in fields(Settings) if field.metadata}
    assert set(re.findall(r"^\| `(--[a-z-]+)` \|", page, re.MULTILINE)) == flags | {"--config"}
