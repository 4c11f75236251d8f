"""One process's answer to an admin call."""

from typing import Any

from baton.proto.admin_pb2 import AdminResult


def done(member_id: str, **values: Any) -> AdminResult:
    """`values` are plain JSON."""
    result = AdminResult(id=member_id)
    result.result.update(values)
    return result


def refused(member_id: str, why: str) -> AdminResult:
    return AdminResult(id=member_id, error=why, cause=AdminResult.CAUSE_REFUSED)


def unknown(member_id: str, kind: str = "node") -> AdminResult:
    return AdminResult(id=member_id, error=f"no live {kind} has this id", cause=AdminResult.CAUSE_UNKNOWN_ID)


def unanswered(member_id: str, why: str) -> AdminResult:
    return AdminResult(id=member_id, error=why, cause=AdminResult.CAUSE_UNANSWERED)
