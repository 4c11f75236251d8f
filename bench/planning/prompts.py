"""Jobs for a trace's requests, whose tokens are equal where their blocks are and nowhere else."""

from baton.bench.workload import Request
from baton.proto.node_pb2 import Job

DIGITS = 5
# Odd, so that no two numbers below 128**DIGITS get the same digits, and large, so that even the first few differ.
SCRAMBLE = 0x4F1BBCDCB
TOKENS_TAG = Job.TOKENS_FIELD_NUMBER << 3 | 2


def job_of(request: Request, index: int) -> Job:
    """`index` makes the rest of the prompt this request's own, and is its `rid`."""
    tokens = prompt_of(request, index)
    # On the wire a token below 128 is one byte, and parsing is far quicker than a list of objects.
    length = bytes(len(tokens) >> shift & 127 | (shift < 28) << 7 for shift in range(0, 35, 7))
    job = Job.FromString(bytes([TOKENS_TAG]) + length + tokens)
    job.rid, job.prompt_length, job.max_length = str(index), len(tokens), len(tokens) + request.output_len
    return job


def prompt_of(request: Request, index: int) -> bytes:
    parts, start = [], 0
    for count, block_id in enumerate(request.block_ids, 1):
        end = min(round(count * request.block_tokens), request.input_len)
        parts.append(_run(2 * block_id, end - start))
        start = end
    return b"".join([*parts, _run(2 * index + 1, request.input_len - start)])


def _run(number: int, length: int) -> bytes:
    """A page's key covers all the tokens before it, so only the first few need differ."""
    number = number * SCRAMBLE % 128**DIGITS
    return bytes([number >> 28, number >> 21 & 127, number >> 14 & 127, number >> 7 & 127, number & 127])[
        :length
    ].ljust(length, b"\0")
