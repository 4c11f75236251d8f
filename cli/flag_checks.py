"""Flags that cannot work, as far as that shows without a model. Each server refuses them, and the doctor names them."""

import os
from dataclasses import replace

from baton.cli.options import variable_name
from baton.cli.sizing import tp_sizes
from baton.cluster.errors import StartError
from baton.cluster.keys import Keys
from baton.cluster.membership import check_membership
from baton.cluster.ranks import check_transport
from baton.cluster.settings import GATEWAY, ROUTER, Settings
from baton.cluster.tls import check_https, mutual_tls
from baton.cluster.tracing import check_tracing
from baton.engine.lora_flags import check_lora_flags
from baton.engine.parallel.layout import Layout
from baton.engine.speculation.flags import check_speculation_flags
from baton.engine.tiers.flags import check_tier_flags
from baton.gateway.labels import label_names
from baton.router.dumps.flags import check_dump_flags
from baton.router.role_flags import role_targets_s


def check_flags(command: str, settings: Settings) -> None:
    """Raises `StartError`."""
    if command == "up" and settings.prefill == 0 and settings.local_prefill == "never":
        raise StartError("with --prefill 0 and --local-prefill never, no node would compute a prompt")
    if command == "up" and settings.prefill == settings.decode == 0:
        raise StartError("with --prefill 0 and --decode 0 there would be no node")
    # click reads an empty variable as an unset one, which here would leave the door open.
    if command in GATEWAY | ROUTER and settings.api_key is None and os.environ.get(variable_name("api_key")) == "":
        raise StartError(f"{variable_name('api_key')} is empty; give it a key, or unset it to serve without one")
    Keys(settings.api_key, settings.admin_key)
    mutual_tls(settings)
    check_https(settings)
    check_membership(settings)
    check_tracing(settings.otlp_traces_endpoint)
    if settings.log_requests_level is not None and not settings.log_requests:
        raise StartError("--log-requests-level does nothing without --log-requests")
    role_targets_s(settings)
    _check_ranks(settings)
    if settings.media_hosts:
        from baton.router.media.hosts import Hosts  # imports NumPy, which a gateway does without

        Hosts(settings.media_hosts)
    check_dump_flags(settings)
    check_lora_flags(settings)
    check_speculation_flags(settings)
    label_names(settings.metrics_labels)
    check_tier_flags(settings.kv_host_tokens, settings.kv_store, settings.kv_store_size, settings.page_size)


def _check_ranks(settings: Settings) -> None:
    for role in ("prefill", "decode"):
        if getattr(settings, f"{role}_tp_size") is not None and not getattr(settings, role):
            raise StartError(f"--{role}-tp-size does nothing with --{role} 0")
    for tp_size in tp_sizes(settings):
        node = replace(settings, tp_size=tp_size)
        Layout.of(node)
        check_transport(node)
