"""The costs file: what one node holds, and what its work takes."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from baton.cluster.errors import StartError
from baton.proto.cluster_pb2 import Costs

MAX_FILE_BYTES = 1 << 20
LEAST_STEP_S = 1e-6

Seconds = Annotated[float, msgspec.Meta(ge=0, le=3600)]
StepSeconds = Annotated[float, msgspec.Meta(ge=LEAST_STEP_S, le=3600)]
Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 28)]


class StepCosts(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """As in the message `Costs`. No step is free, or the clock would stand still."""

    decode_step_s: StepSeconds
    mixed_step_s: StepSeconds
    row_s: Seconds
    dense_row_s: Seconds
    stream_key_s: Seconds
    chunk_pair_s: Seconds
    chunk_key_s: Seconds


class Profile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    version: Literal[1]
    model: str
    device: str
    kv_tokens: Count
    context_length: Count
    chunk_tokens: Count
    max_running_requests: Count
    # A step with a chunk and at most `padded_rows` rows costs as if they were a multiple of `row_multiple`.
    row_multiple: Count
    padded_rows: Annotated[int, msgspec.Meta(ge=0)]
    step: StepCosts
    # Moving one token's KV to another node.
    handoff_token_s: Seconds
    # What the gateway and the router add to a first token: once, and for each token of the prompt.
    frontend_s: Seconds
    frontend_token_s: Seconds
    # How far `step` is from the timings that it was fitted to, as shares of them.
    fit_errors: dict[str, float] = {}

    def costs(self) -> Costs:
        return Costs(**msgspec.structs.asdict(self.step), received_token_s=self.handoff_token_s)

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self)).decode() + "\n"


def read_profile(path: Path) -> Profile:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise StartError(f"--costs {path} is larger than {MAX_FILE_BYTES} bytes")
        return msgspec.json.decode(content, type=Profile)
    except OSError as error:
        raise StartError(f"cannot read --costs {path}: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeError) as error:
        raise StartError(f"--costs {path} is not a version 1 file from `baton bench costs`: {error}") from error
