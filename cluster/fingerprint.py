"""Whether two nodes' pages mean the same."""

from baton.proto.cluster_pb2 import Fingerprint


def describe_mismatch(ours: Fingerprint, theirs: Fingerprint) -> str:
    """Names each field that differs. Empty if the nodes may pair."""
    values = ((field.name, getattr(ours, field.name), getattr(theirs, field.name)) for field in ours.DESCRIPTOR.fields)
    return "; ".join(f"{name} differs ({left!r} and {right!r})" for name, left, right in values if left != right)


def with_weights(fingerprint: Fingerprint, weights: str) -> Fingerprint:
    changed = Fingerprint()
    changed.CopyFrom(fingerprint)
    changed.weights = weights
    return changed
