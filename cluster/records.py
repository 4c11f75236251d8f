"""A member's stored record, the same in etcd and in the run directory: `{"version": 1, "member": {...}}`."""

import json
import logging

from google.protobuf import json_format

from baton.proto.cluster_pb2 import Member

# New fields do not change this: readers skip the ones that they do not know.
FORMAT_VERSION = 1

log = logging.getLogger(__name__)


def encode_record(member: Member) -> bytes:
    fields = json_format.MessageToDict(member, preserving_proto_field_name=True)
    return json.dumps({"version": FORMAT_VERSION, "member": fields}).encode()


def decode_record(record: bytes) -> Member:
    """Raises ValueError if `record` is not in this format."""
    try:
        document = json.loads(record)
        if document["version"] != FORMAT_VERSION:
            raise ValueError(f"its format version is {document['version']!r}, not {FORMAT_VERSION}")
        return json_format.ParseDict(document["member"], Member(), ignore_unknown_fields=True)
    except (KeyError, TypeError, RecursionError, json_format.ParseError) as error:
        raise ValueError("it is not a member's record") from error


class RecordReader:
    """Turns successive views of records into views of members. It parses what changed, and warns once for each id."""

    def __init__(self) -> None:
        self._parsed: dict[str, tuple[bytes, Member | None]] = {}

    def read(self, records: dict[str, bytes]) -> dict[str, Member]:
        self._parsed = {name: (record, self._parse(name, record)) for name, record in records.items()}
        return {name: member for name, (_, member) in self._parsed.items() if member is not None}

    def _parse(self, name: str, record: bytes) -> Member | None:
        known_record, known_member = self._parsed.get(name, (None, Member()))
        if record == known_record:
            return known_member
        try:
            return decode_record(record)
        except ValueError as error:
            if known_member is not None:
                log.warning("ignoring the membership record %r: %s", name, error)
            return None
