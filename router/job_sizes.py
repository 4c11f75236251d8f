"""The limits that keep a job, and what is reported about it, within one message and within the router's memory."""

from baton.cluster.channels import MAX_JOBS_MESSAGE_BYTES
from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb
from baton.proto.node_pb2 import Job

MIB = 2**20
# Both leave room in a message for the small things that share it.
MAX_JOB_BYTES = 48 * MIB
MAX_REPORT_BYTES = 48 * MIB
# Each logprob is a message of its own, and serialising this many holds the event loop for a tenth of a second.
MAX_LOGPROBS_BYTES = 16 * MIB
# Each choice has a copy of the job.
MAX_COPIES_BYTES = 128 * MIB
# It joins at most 8 MiB of others in its message.
MAX_MEDIA_JOB_BYTES = MAX_JOBS_MESSAGE_BYTES - 9 * MIB
MAX_MEDIA_COPIES_BYTES = 1024 * MIB
# What a caller that does not read can leave waiting.
MAX_REPLY_BYTES = 1024 * MIB
# A logprob with its token's id, text and bytes.
ENTRY_BYTES = 32
ECHOED_TOKEN_BYTES = 8


def token_bytes(job: Job, hidden_size: int) -> int:
    """About how much is reported with each generated token."""
    asked = job.sampling
    return ENTRY_BYTES * (1 + asked.top_logprobs + len(asked.listed_tokens)) + 4 * hidden_size * asked.hidden_states


def report_bytes(request: pb.GenerateRequest, job: Job, hidden_size: int) -> dict[str, int]:
    """About how much is reported about the prompt, by the field that asks for it. Empty if nothing is."""
    sizes = {}
    if request.echo:
        sizes["echo"] = job.prompt_length * ECHOED_TOKEN_BYTES
    if request.HasField("logprob_start_len"):
        sizes["logprob_start_len"] = (job.prompt_length - request.logprob_start_len) * token_bytes(job, 0)
    if request.return_hidden_states:
        sizes["return_hidden_states"] = job.prompt_length * 4 * hidden_size
    return sizes


def check_sizes(request: pb.GenerateRequest, job: Job, hidden_size: int) -> None:
    choices = request.sampling_params.n or 1
    if choices > 1 or job.media or request.HasField("input_embeds") or job.sampling.HasField("grammar"):
        size, extra = job.ByteSize(), "media" if job.media else "grammar"
        one, every = (MAX_MEDIA_JOB_BYTES, MAX_MEDIA_COPIES_BYTES) if job.media else (MAX_JOB_BYTES, MAX_COPIES_BYTES)
        _check(f"the prompt and its {extra}", size, one, request.WhichOneof("prompt") or "")
        _check(f"{choices} copies of the prompt and its {extra}", choices * size, every, "n")
    if sizes := report_bytes(request, job, hidden_size):
        what = f"what {' and '.join(sizes)} would return for {choices} x {job.prompt_length} prompt tokens"
        _check(what, choices * sum(sizes.values()), MAX_REPORT_BYTES, max(sizes, key=sizes.__getitem__))
        what = f"the logprobs of {choices} x {job.prompt_length - request.logprob_start_len} prompt tokens"
        _check(what, choices * sizes.get("logprob_start_len", 0), MAX_LOGPROBS_BYTES, "logprob_start_len")
    if request.return_hidden_states or request.token_ids_logprob:
        count = choices * (job.max_length - job.prompt_length)
        what = f"the hidden states and logprobs of {count} new tokens (max_new_tokens)"
        _check(what, count * token_bytes(job, hidden_size), MAX_REPLY_BYTES, "max_new_tokens")


def _check(what: str, size: int, limit: int, field: str) -> None:
    if size > limit:
        raise RequestError(f"{what} would take {-(-size // MIB)} MiB; the limit is {limit // MIB} MiB", field)
