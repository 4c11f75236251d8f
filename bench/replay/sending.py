"""Sends each case at its time, and judges what comes back."""

import asyncio
import secrets
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import aiohttp
import msgspec

from baton.bench.replay.cases import Case
from baton.bench.replay.comparing import Difference, can_compare, compare
from baton.cluster.dump_format import Answer, request_to_json
from baton.cluster.keys import bearer_metadata

CONNECT_TIMEOUT_S = 15.0
SESSION_TIMEOUT_S = 24 * 3600

Verdict = Literal["same", "different", "failed", "uncompared", "skipped"]


class Result(msgspec.Struct):
    rid: str
    verdict: Verdict
    reason: str = ""
    differences: list[Difference] = []


class _Answers(msgspec.Struct):
    answers: list[Answer]


class _Failed(Exception):
    pass


class Replay:
    """A `speed` of 0 waits for nothing. A session's requests go one after another, in a new session."""

    def __init__(self, cases: list[Case], speed: float, max_open: int, on_result: Callable[[Result], None]) -> None:
        # The furthest that a request fell behind its time.
        self.late_s = 0.0
        self._cases = cases
        self._speed = speed
        self._slots = asyncio.Semaphore(max_open)
        self._on_result = on_result
        self._results: dict[Case, Result] = {}
        # New ids, since the old ones may still be open.
        prefix = f"replay-{secrets.token_hex(4)}"
        self._rids = {case: f"{prefix}-{number}" for number, case in enumerate(cases)}
        self._last_turns = {case.session: case for case in cases if case.session and not case.skipped}
        self._sessions: dict[str, str] = {}

    async def run(self, url: str, api_key: str | None) -> list[Result]:
        self._url = url
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=ssl.create_default_context()),
            headers={"content-type": "application/json", **dict(bearer_metadata(api_key))},
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S),
        )
        first_at = next((case.record.arrived_at for case in self._cases if not case.skipped), 0.0)
        started, turns = time.monotonic(), dict[str, asyncio.Task[None]]()
        async with self._http, asyncio.TaskGroup() as tasks:
            for case in self._cases:
                if case.skipped:
                    self._report(case, Result(case.record.rid, "skipped", case.skipped))
                    continue
                due = started + (case.record.arrived_at - first_at) / self._speed if self._speed else started
                await asyncio.sleep(due - time.monotonic())
                await self._slots.acquire()
                if self._speed:
                    self.late_s = max(self.late_s, time.monotonic() - due)
                task = tasks.create_task(self._send(case, turns.get(case.session)))
                if case.session:
                    turns[case.session] = task
        return [self._results[case] for case in self._cases]

    async def _send(self, case: Case, previous_turn: asyncio.Task[None] | None) -> None:
        if previous_turn:
            await previous_turn
        try:
            result = _judge(case, await self._ask(case))
        except _Failed as error:
            result = Result(case.record.rid, "failed", str(error))
        if self._last_turns.get(case.session) is case and case.session in self._sessions:
            with suppress(_Failed):  # it ends by itself
                await self._post("/close_session", {"session_id": self._sessions.pop(case.session)})
        self._slots.release()
        self._report(case, result)

    async def _ask(self, case: Case) -> list[Answer]:
        request = case.request()
        request.rid = self._rids[case]
        try:
            if case.session:
                if case.session not in self._sessions:
                    opened = await self._post("/open_session", {"timeout": SESSION_TIMEOUT_S})
                    self._sessions[case.session] = msgspec.json.decode(opened, type=str)
                request.session_params.id = self._sessions[case.session]
                request.session_params.rid = self._rids[case.parent] if case.parent else ""
            return msgspec.json.decode(await self._post("/replay", request_to_json(request)), type=_Answers).answers
        except msgspec.DecodeError as error:
            raise _Failed(f"the reply is not a Baton gateway's: {error}") from None

    async def _post(self, path: str, body: Any) -> bytes:
        try:
            async with self._http.post(
                self._url + path, data=msgspec.json.encode(body), allow_redirects=False
            ) as reply:
                content = await reply.read()
        except (aiohttp.ClientError, OSError) as error:
            raise _Failed(f"the connection failed: {error or type(error).__name__}") from None
        if reply.status == 200:
            return content
        try:
            reason = msgspec.json.decode(content)["error"]["message"]
        except (msgspec.DecodeError, LookupError, TypeError):
            reason = reply.reason
        raise _Failed(f"HTTP {reply.status}: {reason}")

    def _report(self, case: Case, result: Result) -> None:
        self._results[case] = result
        self._on_result(result)


def _judge(case: Case, answers: list[Answer]) -> Result:
    record, by_index = case.record, {answer.index: answer for answer in answers}
    if not (recorded := list(filter(can_compare, record.answers))):
        return Result(record.rid, "uncompared", f"the dump has no answer ({record.outcome})")
    found = (compare(answer, by_index.get(answer.index, Answer())) for answer in recorded)
    differences = [difference for difference in found if difference]
    return Result(record.rid, "different" if differences else "same", differences=differences)
