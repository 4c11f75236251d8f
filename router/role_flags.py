"""The flags of `--auto-roles`, checked before anything is loaded."""

from baton.cluster.errors import StartError
from baton.cluster.settings import Settings


def role_targets_s(settings: Settings) -> tuple[float, float] | None:
    """To the first token and between tokens, or None without --auto-roles."""
    if not settings.auto_roles:
        if settings.ttft_target is not None:
            raise StartError("--ttft-target needs --auto-roles, since nothing else plans for it")
        return None
    if settings.ttft_target is None or settings.itl_target is None:
        targets = {"--ttft-target": settings.ttft_target, "--itl-target": settings.itl_target}
        raise StartError(f"--auto-roles needs {' and '.join(name for name, ms in targets.items() if ms is None)}")
    if settings.decode == 0 or settings.is_embedding:
        flag = "--is-embedding" if settings.is_embedding else "--decode 0"
        raise StartError(f"--auto-roles has no split to choose with {flag}, which generates nothing")
    return settings.ttft_target / 1000, settings.itl_target / 1000
