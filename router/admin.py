"""Checks an admin call, and takes it to the processes that it is for."""

import asyncio

from baton.cluster.admin_results import done, unknown
from baton.cluster.errors import RequestError
from baton.cluster.log_level import log_level, set_log_level
from baton.proto import admin_pb2 as pb
from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL
from baton.proto.inference_pb2 import ERROR_CODE_UNAVAILABLE
from baton.router.node_calls import NodeCalls, gather
from baton.router.peers import Peers
from baton.router.placement import Fleet
from baton.router.request_log import EVERYTHING, RequestLog
from baton.router.switches import RoleSwitches

MAX_IDS = 4096
MAX_ID_CHARS = 256
MAX_CALL_BYTES = 64 << 10
MAX_SLEEP_S = 3600.0
MAX_ITL_TARGET_MS = 1e6
LOG_LEVELS = ("debug", "info", "warning", "error")


class Admin:
    def __init__(
        self, router_id: str, fleet: Fleet, calls: NodeCalls, peers: Peers, request_log: RequestLog | None = None
    ) -> None:
        self._request_log = request_log or RequestLog(None)
        self.switches = RoleSwitches(fleet, calls)
        self._router_id = router_id
        self._fleet = fleet
        self._calls = calls
        self._peers = peers

    async def call(self, request: pb.AdminRequest, authorization: str, timeout_s: float) -> pb.AdminResponse:
        _check(request)
        if request.this_router_only:
            return pb.AdminResponse(results=[self._configure_logging(request.configure_logging)])
        ids = list(dict.fromkeys(request.ids))
        if request.HasField("set_role"):
            answers = {each: self.switches.begin(each, request.set_role.role) for each in ids}
            return pb.AdminResponse(results=await gather(answers, timeout_s))
        if request.HasField("configure_logging"):
            return pb.AdminResponse(results=await self._call_everyone(request, ids, authorization, timeout_s))
        ids = ids or sorted(self._fleet.nodes)
        if not ids:
            raise RequestError("this router reaches no node", code=ERROR_CODE_UNAVAILABLE)
        if request.HasField("measure_bandwidth"):
            source = self._address_source(request.measure_bandwidth)
            ids = ids if request.ids else [each for each in ids if each != source]
        return pb.AdminResponse(results=await self._call_nodes(request, ids, timeout_s))

    async def _call_nodes(self, request: pb.AdminRequest, ids: list[str], timeout_s: float) -> list[pb.AdminResult]:
        request.ClearField("ids")
        return await gather({each: self._calls.send(each, request) for each in ids}, timeout_s)

    async def _call_everyone(
        self, request: pb.AdminRequest, ids: list[str], authorization: str, timeout_s: float
    ) -> list[pb.AdminResult]:
        peers = {peer.id: peer for peer in self._peers.live()}
        of_routers = [field.name for field, _ in request.configure_logging.ListFields() if field.name != "log_level"]
        if of_routers and ids and all(each in self._fleet.nodes for each in ids):
            raise RequestError(f"{of_routers[0]} is for routers, and the call names only nodes", of_routers[0])
        ids = ids or sorted([self._router_id, *peers, *self._fleet.nodes])
        of_nodes, of_peers = await asyncio.gather(
            self._call_nodes(request, [each for each in ids if each in self._fleet.nodes], timeout_s),
            asyncio.gather(*(self._peers.admin(peers[each], request, authorization) for each in ids if each in peers)),
        )
        results = {result.id: result for result in (*of_nodes, *of_peers)}
        if self._router_id in ids:
            results[self._router_id] = self._configure_logging(request.configure_logging)
        return [results.get(each) or unknown(each, "node or router") for each in ids]

    def _configure_logging(self, call: pb.ConfigureLogging) -> pb.AdminResult:
        if call.HasField("log_level"):
            set_log_level(call.log_level)
        requests = self._request_log
        if call.HasField("log_requests"):
            requests.enabled = call.log_requests
        if call.HasField("log_requests_level"):
            requests.level = call.log_requests_level
        return done(
            self._router_id, log_level=log_level(), log_requests=requests.enabled, log_requests_level=requests.level
        )

    def _address_source(self, call: pb.MeasureBandwidth) -> str:
        """The address comes from the peer's own record, so that no caller can point a node at anything else."""
        source = self._fleet.nodes.get(call.source)
        if source is None or not source.capacity.bootstrap_address:
            raise RequestError(f"source {call.source[:MAX_ID_CHARS]!r} is not a node that has started", "source")
        call.source_address = source.capacity.bootstrap_address
        return source.id


def _check(request: pb.AdminRequest) -> None:
    """What holds for every process. A node checks what depends on its own sizes."""
    name = request.WhichOneof("call")
    if name is None:
        raise RequestError("the request holds no call that this router knows", "call")
    if getattr(request, name).ByteSize() > MAX_CALL_BYTES:
        raise RequestError(f"{name} is larger than {MAX_CALL_BYTES} bytes", name)
    if len(request.ids) > MAX_IDS or any(len(each) > MAX_ID_CHARS for each in request.ids):
        raise RequestError(f"ids may hold {MAX_IDS} ids of up to {MAX_ID_CHARS} characters", "ids")
    if request.this_router_only and name != "configure_logging":
        raise RequestError(f"{name} is not a call for routers", "this_router_only")
    if name == "set_role" and not request.ids:
        raise RequestError("name the node whose role to switch", "ids")
    if name == "set_role" and request.set_role.role not in (ROLE_PREFILL, ROLE_DECODE):
        raise RequestError("role must be prefill or decode", "role")
    if not 0 <= request.slow_down.forward_sleep_time <= MAX_SLEEP_S:
        raise RequestError(f"forward_sleep_time must be from 0 to {MAX_SLEEP_S:g} seconds", "forward_sleep_time")
    if (target := request.set_internal_state.itl_target) and not 1 <= target <= MAX_ITL_TARGET_MS:
        raise RequestError(f"itl_target must be from 1 to {MAX_ITL_TARGET_MS:.0f} ms, or 0 for none", "itl_target")
    if request.configure_logging.HasField("log_level") and request.configure_logging.log_level not in LOG_LEVELS:
        raise RequestError(f"log_level must be one of {', '.join(LOG_LEVELS)}", "log_level")
    if request.configure_logging.log_requests_level > EVERYTHING:
        raise RequestError(f"log_requests_level must be from 0 to {EVERYTHING}", "log_requests_level")
    if request.measure_bandwidth.source_address:
        raise RequestError("source_address is for routers to set", "source_address")
