"""Conversations that a router remembers: in each session, a tree of requests.

A turn stores only the tokens that it adds to its parent's. The nodes hold no more than cached pages, so a session
outlives any node, but not its router. No I/O happens here, and time is passed in.
"""

import math
import secrets
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb
from baton.proto.node_pb2 import Job
from baton.router.journal import Affinity
from baton.router.limits import check_size

MAX_SESSIONS = 16384
MAX_ID_CHARACTERS = 256
MAX_TIMEOUT_S = 7 * 24 * 3600
MAX_TURNS = 4096
MAX_SESSION_TOKENS = 4 * 2**20
# For all sessions together, at four bytes each. A turn's own record weighs about as much as TURN_TOKENS.
MAX_HELD_TOKENS = 64 * 2**20
TURN_TOKENS = 256


@dataclass(eq=False)
class Turn:
    rid: str
    parent: "Turn | None"
    # How many of the parent's tokens come before its own.
    start: int
    prompt_length: int
    # Of its prompt and reply; while it runs, the most that it can reach.
    length: int
    # Set while it runs.
    abort: Callable[[], None] | None
    # The id of the node that had its KV at the end.
    home_id: str = ""
    # The weights and adapter that made that KV.
    model: str = ""
    tokens: "array[int]" = field(default_factory=lambda: array("I"))
    children: "list[Turn]" = field(default_factory=list)


@dataclass(eq=False)
class Session:
    id: str
    timeout_s: float
    capacity_tokens: int
    expires: float = math.inf
    # What the nodes call it, since an id may be used again.
    name: str = field(default_factory=lambda: secrets.token_hex(8))
    affinity: Affinity = field(default_factory=Affinity)
    turns: dict[str, Turn] = field(default_factory=dict)
    used_tokens: int = 0
    running: int = 0


@dataclass(frozen=True)
class History:
    """What a request continues."""

    session: Session
    parent: Turn | None
    tokens: "array[int]"
    # How many tokens the session can take besides.
    room_tokens: int


class Sessions:
    def __init__(self, default_timeout_s: float, on_close: Callable[[str, Affinity], None]) -> None:
        """`on_close` gets a session's name and nodes, once it is closed and its last request has ended."""
        self._default_timeout_s = default_timeout_s
        self._on_close = on_close
        self._open: dict[str, Session] = {}
        self._held_tokens = 0
        # No session expires sooner.
        self._next_expiry = math.inf

    def __len__(self) -> int:
        return len(self._open)

    def open(self, request: pb.OpenSessionRequest, now: float) -> str:
        self.expire(now)
        session_id = request.session_id or secrets.token_hex(16)
        check_size("session_id", len(session_id), MAX_ID_CHARACTERS, "characters")
        check_size("capacity_tokens", request.capacity_tokens, MAX_SESSION_TOKENS, "tokens")
        if not 0 <= request.timeout_s <= MAX_TIMEOUT_S:
            raise RequestError(f"timeout_s must be from 0 to {MAX_TIMEOUT_S}, not {request.timeout_s}", "timeout_s")
        if session_id in self._open:
            raise RequestError(f"session {session_id!r} is already open", "session_id", pb.ERROR_CODE_DUPLICATE_REQUEST)
        if len(self._open) >= MAX_SESSIONS:
            raise RequestError(f"this router has {MAX_SESSIONS} open sessions already", code=pb.ERROR_CODE_OVERLOADED)
        timeout_s = request.timeout_s or self._default_timeout_s
        session = self._open[session_id] = Session(session_id, timeout_s, request.capacity_tokens or MAX_SESSION_TOKENS)
        self._touch(session, now)
        return session_id

    def close(self, session_id: str, now: float) -> None:
        """Its running requests go on to their end."""
        self._close(self._find(session_id, "session_id", now))

    def expire(self, now: float) -> None:
        if now >= self._next_expiry:
            for session in [session for session in self._open.values() if session.expires <= now]:
                self._close(session)
            self._next_expiry = min((session.expires for session in self._open.values()), default=math.inf)

    def history(self, request: pb.GenerateRequest, now: float) -> History:
        """Changes no turn, since the request may yet be refused."""
        params = request.session_params
        session = self._find(params.id, "session_params", now)
        self._touch(session, now)
        parent = self._parent(session, params.rid)
        length = 0 if parent is None else parent.prompt_length if params.drop_previous_output else parent.length
        kept = len(range(length)[: params.offset or None])
        return History(session, parent, _tokens_of(parent, kept), _room(session, _replaced(session, parent, request)))

    def begin(self, history: History, request: pb.GenerateRequest, job: Job, abort: Callable[[], None]) -> Turn:
        """Adds a running turn, and names the session in `job`. Other requests may have come since `history`."""
        session, parent, start = history.session, history.parent, len(history.tokens)
        if self._open.get(session.id) is not session:
            raise _not_found(session.id, "session_params")
        if self._parent(session, request.session_params.rid) is not parent:
            raise RequestError(f"request {request.session_params.rid!r} has just been replaced", "session_params")
        replaced = _replaced(session, parent, request)
        self._check_room(session, replaced, request.rid, job.max_length - start)
        self._forget(session, replaced)

        turn = session.turns[request.rid] = Turn(request.rid, parent, start, job.prompt_length, job.max_length, abort)
        if parent:
            parent.children.append(turn)
        session.used_tokens += turn.length - start
        session.running += 1
        session.expires = math.inf
        self._held_tokens += TURN_TOKENS
        job.session = session.name
        return turn

    def end(self, session: Session, turn: Turn, tokens: Sequence[int] | None, now: float) -> None:
        """`tokens` are those from `turn.start` on, or None for a request that failed or was given up."""
        turn.abort = None
        session.running -= 1
        self._touch(session, now)
        if self._open.get(session.id) is not session:
            if not session.running:
                self._on_close(session.name, session.affinity)
        elif session.turns.get(turn.rid) is not turn:
            return
        elif tokens is None:
            self._forget(session, [turn])
        else:
            turn.tokens.extend(tokens)
            session.used_tokens -= turn.length - turn.start - len(tokens)
            turn.length = turn.start + len(tokens)
            self._held_tokens += len(tokens)

    def _find(self, session_id: str, param: str, now: float) -> Session:
        self.expire(now)
        if session_id not in self._open:
            raise _not_found(session_id, param)
        return self._open[session_id]

    def _parent(self, session: Session, rid: str) -> Turn | None:
        if not rid:
            return None
        if (turn := session.turns.get(rid)) is None:
            message = f"session {session.id!r} has no request {rid[:256]!r}: it is unknown, failed or was replaced"
            raise RequestError(message, "session_params")
        if turn.abort:
            raise RequestError(f"request {rid!r} of session {session.id!r} has not finished", "session_params")
        return turn

    def _check_room(self, session: Session, replaced: list[Turn], rid: str, token_count: int) -> None:
        if rid in session.turns and session.turns[rid] not in replaced:
            message = f"session {session.id!r} already has a request with rid {rid!r}"
            raise RequestError(message, "rid", pb.ERROR_CODE_DUPLICATE_REQUEST)
        if len(session.turns) - len(replaced) >= MAX_TURNS:
            raise RequestError(f"session {session.id!r} has {MAX_TURNS} requests, which is the limit", "session_params")
        if token_count > (room := _room(session, replaced)):
            message = f"the request may add {token_count} tokens to session {session.id!r}, which has room for {room}"
            raise RequestError(f"{message} more of its {session.capacity_tokens}", "session_params")
        if self._held_tokens - sum(map(_weight, replaced)) + token_count > MAX_HELD_TOKENS:
            message = f"this router's sessions hold their limit of {MAX_HELD_TOKENS} tokens; close some"
            raise RequestError(message, "session_params", pb.ERROR_CODE_OVERLOADED)

    def _forget(self, session: Session, turns: list[Turn]) -> None:
        """`turns` include all their descendants. Those that still run are aborted."""
        for turn in turns:
            del session.turns[turn.rid]
            session.used_tokens -= turn.length - turn.start
            self._held_tokens -= _weight(turn)
        for parent in {turn.parent for turn in turns if turn.parent}:
            parent.children = [child for child in parent.children if child.rid in session.turns]
        for turn in turns:
            if turn.abort:
                turn.abort()

    def _close(self, session: Session) -> None:
        del self._open[session.id]
        for turn in session.turns.values():
            self._held_tokens -= _weight(turn)
            turn.children.clear()  # a turn and its parent refer to each other
        session.turns.clear()
        if not session.running:
            self._on_close(session.name, session.affinity)

    def _touch(self, session: Session, now: float) -> None:
        if not session.running:
            session.expires = now + session.timeout_s
            self._next_expiry = min(self._next_expiry, session.expires)


def _tokens_of(turn: Turn | None, length: int) -> "array[int]":
    tokens = array("I", [0]) * length
    while turn and length:
        if turn.start < length:
            tokens[turn.start : length] = turn.tokens[: length - turn.start]
            length = turn.start
        turn = turn.parent
    return tokens


def _replaced(session: Session, parent: Turn | None, request: pb.GenerateRequest) -> list[Turn]:
    """The turns that give way to this request. A resumed one takes its own place again, and no other."""
    if request.HasField("resume"):
        own = session.turns.get(request.rid)
        turns = [own] if own and own.parent is parent else []
    elif not request.session_params.replace:
        return []
    else:
        turns = list(parent.children) if parent else [turn for turn in session.turns.values() if not turn.parent]
    for turn in turns:  # grows as it is read
        turns += turn.children
    return turns


def _room(session: Session, replaced: list[Turn]) -> int:
    return session.capacity_tokens - session.used_tokens + sum(turn.length - turn.start for turn in replaced)


def _weight(turn: Turn) -> int:
    return TURN_TOKENS + len(turn.tokens)


def _not_found(session_id: str, param: str) -> RequestError:
    reasons = "it was never opened, was closed, has expired, or lives on another router or on one that was lost"
    message = f"session {session_id[:MAX_ID_CHARACTERS]!r} is not open here: {reasons}"
    return RequestError(message, param, pb.ERROR_CODE_SESSION_NOT_FOUND)
