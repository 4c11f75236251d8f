"""The real worker and dispatcher, with in-memory stand-ins for their sockets and transports."""

from functools import partial

from baton.bootstrap.landings import Landings
from baton.bootstrap.leases import LEASE_TABLE_BYTES, Leases, lease_holds
from baton.bootstrap.room import Delivery, LinkDown, close_frame, layers_of
from baton.engine.core.pacing import Pacer
from baton.engine.core.page_pool import PagePool
from baton.engine.core.scheduler import Scheduler
from baton.engine.core.speculator import Speculator
from baton.engine.core.step_meter import StepMeter
from baton.engine.engine import Engine
from baton.engine.tiers.tiers import Tiers
from baton.node.worker import Worker
from baton.proto.cluster_pb2 import STATE_DRAINING, STATE_READY, Capacity, Costs, Fingerprint, Member
from baton.proto.node_pb2 import EngineCommand, Failure, NodeFrame, RouterFrame
from baton.router.dispatcher import Dispatcher
from baton.router.placement import Fleet
from tests.engine.tiers.fakes import FakeMover
from tests.simulation.model import FakeRunner, Oracle

CONTEXT_LENGTH = 48


def copy(message):
    return type(message).FromString(message.SerializeToString())


class Node:
    def __init__(self, world, role):
        rng, page_size = world.rng, world.page_size
        pages = -(-CONTEXT_LENGTH // page_size) + (40 if world.calm else rng.choice([0, 2, 20]))
        max_running = rng.choice([1, 3, 8])
        self.world = world
        self.alive = True
        self.is_replaced = False
        self.frozen_until = 0.0
        self.runner = FakeRunner(pages, page_size, world.layers)
        # Steps take random times here, so a pacer's chunks are of every size.
        pacer = rng.choice([None, Pacer(rng.uniform(0.005, 0.05), row_multiple=rng.choice([1, 4]))])
        self.scheduler = Scheduler(PagePool(pages, page_size), rng.choice([1, 5, 16, 64]), max_running, pacer)
        if rng.random() < 0.3:
            oracle = Oracle(self.runner, rng, rng.choice([0.5, 1]))
            self.scheduler.speculator = Speculator(oracle, rng.randint(1, 5), 16, lambda work: work.decode, float)
        self.leases = Leases(memoryview(bytearray(LEASE_TABLE_BYTES)).cast("Q"))
        self.landings = Landings()
        # Some nodes know only whole pages, as in a rolling upgrade.
        engine, layers = Engine(self.scheduler, self.runner), world.layers if rng.random() < 0.85 else 0
        self.mover = FakeMover(self.runner, world.store, lambda: "corrupt" if world.misbehaves(0.05) else "")
        self.tiers = self._new_tiers() if not world.calm and rng.random() < 0.4 else None
        # Learning costs is slow, so few nodes do.
        meter = StepMeter(None if rng.random() < 0.1 else Costs(decode_step_s=0.01, mixed_step_s=0.01, row_s=1e-4))
        self.worker = Worker(
            engine, CONTEXT_LENGTH, self.leases, self.landings, self.dial, layers, meter=meter, tiers=self.tiers
        )
        capacity = Capacity(
            fingerprint=Fingerprint(model="model", page_size=page_size),
            context_length=CONTEXT_LENGTH,
            kv_tokens=pages * page_size,
            max_running_requests=max_running,
            computes_prompts=world.fallback,
            computes_when_faster=world.fallback and rng.random() < 0.5,
            chunk_tokens=self.scheduler.chunk_tokens,
            shares_prefixes=not world.calm,
        )
        self.member = Member(id=f"node-{len(world.nodes)}", role=role, state=STATE_READY, capacity=capacity)
        self.streams = {}
        self.links = {}
        self.inbox = []
        self._step_due = False
        self._tick_due = False
        self._busy_lanes = set()

    def _new_tiers(self):
        host_pages, buffer_pages = self.world.rng.choice([(3, 0), (40, 0), (0, 8), (10, 4)])
        store = self.mover if buffer_pages else None
        return Tiers(
            self.scheduler, None, self.mover, host_pages, store, buffer_pages, lambda: int(self.world.now * 1e9)
        )

    def later(self, delay_s, action):
        """Whatever happens on a node waits while it is frozen, and never happens once it is dead."""

        def run():
            if self.world.now < self.frozen_until:
                self.later(self.frozen_until - self.world.now, action)
            elif self.alive:
                action()

        self.world.later(delay_s, run)

    def post(self, event):
        self.inbox.append(event)
        self.wake()

    def wake(self):
        if not self._step_due:
            self._step_due = True
            self.later(self.world.rng.uniform(0.001, 0.02), self._step)

    def dial(self, peer):
        if peer.id not in self.links or self.links[peer.id].down:
            self.links[peer.id] = Link(self.world, self, self.world.nodes[peer.id]).receiver_end
        return self.links[peer.id]

    def on_attached(self, router_id):
        pass

    def drain(self):
        self.member.state = STATE_DRAINING
        self.wake()

    def die(self):
        self.alive = False
        self.world.cut(self)

    def held_pages(self):
        return [*self.scheduler.held_pages(), *(page for room in self._rooms() for page in room.held_pages)]

    def _rooms(self):
        halves = (self.worker.sender, self.worker.receiver, self.worker.lender, self.worker.borrower)
        return [room for half in halves for room in half.rooms.values()]

    def _step(self):
        self._step_due = False
        events, self.inbox = self.inbox, []
        if self.member.state == STATE_DRAINING and all(stream.released for stream in self.streams.values()):
            events.append(EngineCommand(drain=True))
        report = self._work(events)
        self.scheduler.pool.check(self.held_pages())
        if any(plan.stored for plan, _ in self.runner.steps):
            self._run_layers()
        if self.tiers:
            self.tiers.check()
            for lane in [lane for lane, work in self.mover.lanes.items() if work and lane not in self._busy_lanes]:
                self._busy_lanes.add(lane)
                self.later(self.world.delay_s(), partial(self._run_lane, lane))

        self.member.load.CopyFrom(self.worker.load())
        for router_id, stream in self.streams.items():
            stream.to_router(report.frames[router_id])
        if report.drained:
            self.later(0.5, self.die)
        elif self.worker.engine.busy:
            self.wake()
        elif self._rooms() and not self._tick_due:
            self._tick_due = True
            self.later(10.0, self._tick)

    def _work(self, events):
        for event in events:
            self.worker.handle(event, self.world.now)
        self.worker.step(self.world.now)
        return self.worker.take_report()

    def _run_lane(self, lane):
        self._busy_lanes.remove(lane)
        self.mover.run(lane)
        self.wake()

    def _run_layers(self):
        """The device goes on between the loop's steps, so layers leave, and faults strike, in the middle of one."""
        self.later(self.world.rng.uniform(0, 0.01), lambda: self.runner.run_layer() and self._run_layers())

    def _tick(self):
        self._tick_due = False
        self.wake()


class Pipe:
    """One direction of a connection: late and sometimes twice, but in order."""

    def __init__(self, world, later):
        self.world = world
        self._later = later
        self._queue = []

    def send(self, action, may_repeat=True):
        for _ in range(1 + (may_repeat and self.world.misbehaves(0.02))):
            self._queue.append(action)
            self._later(self.world.delay_s(), lambda: self._queue.pop(0)())


class Stream:
    """Between a router and a node. When it breaks, what is under way is lost and each end notices in its own time."""

    def __init__(self, world, router, node):
        self.world, self.router, self.node = world, router, node
        self.parts = (router, node)
        self.broken = self.released = False
        self._up, self._down = Pipe(world, node.later), Pipe(world, router.later)
        world.connections.append(self)
        self._up.send(self._attach)

    def submit(self, job):
        self.command(RouterFrame(jobs=[job]))

    def cancel(self, attempt):
        self.command(RouterFrame(cancels=[attempt]))

    def want_cache(self):
        self.command(RouterFrame(wants_cache=True))

    def release(self):
        self._up.send(lambda: setattr(self, "released", True) or self.node.wake())

    def to_router(self, frame):
        frame = copy(frame)
        if frame.cache and self.world.misbehaves(0.05):
            frame.ClearField("cache")
        frame.member.CopyFrom(self.node.member)
        self._down.send(lambda: self.broken or self.router.on_frame(self, frame))

    def snap(self):
        self.broken = True
        self.node.later(self.world.notice_s(), self._detach)
        self.router.later(self.world.notice_s(), partial(self.router.lose, self.node))

    def command(self, frame):
        frame.router_id = self.router.id
        self._up.send(lambda: self.broken or self.node.post(EngineCommand(frame=copy(frame))), not frame.calls)

    def _attach(self):
        earlier = self.node.streams.get(self.router.id)
        if not self.broken and earlier is not self:
            if earlier:
                earlier._detach()
            self.node.streams[self.router.id] = self
            self.node.on_attached(self.router.id)
            self.to_router(NodeFrame())

    def _detach(self):
        if self.node.streams.get(self.router.id) is self:
            del self.node.streams[self.router.id]
            self.node.post(EngineCommand(detach=self.router.id))


class LinkEnd:
    def __init__(self, node, peer, send, block_pages):
        self.node, self.peer_id, self.send, self.block_pages = node, peer.member.id, send, block_pages
        self.early_layer_pages = node.world.rng.choice([0, 0, 4, 100])
        self.down = False

    def deliver(self, frame):
        if not self.down:
            self.node.post(Delivery(self, copy(frame)))

    def go_down(self):
        self.down = True
        self.node.post(LinkDown(self, Failure.CAUSE_HANDOFF, "the link broke"))


class Link:
    """Between two nodes. Frames also get lost, and the sender's overtake each other, as they do on several lanes."""

    def __init__(self, world, receiver, sender):
        self.world, self.receiver, self.sender = world, receiver, sender
        self.parts = (receiver, sender)
        self.broken = False
        block_pages = world.rng.choice([1, 3, 100])
        self.receiver_end = LinkEnd(receiver, sender, self._to_sender, block_pages)
        self.sender_end = LinkEnd(sender, receiver, self._to_receiver, block_pages)
        self._up = Pipe(world, sender.later)
        world.connections.append(self)
        if not sender.alive or world.now < sender.frozen_until:
            self.snap()

    def snap(self):
        self.broken = True
        for end in (self.receiver_end, self.sender_end):
            end.node.later(self.world.notice_s(), end.go_down)

    def _to_sender(self, frame):
        if not self.broken and not self.world.misbehaves(0.005):
            self._up.send(lambda: self.broken or self.sender_end.deliver(frame))

    def _to_receiver(self, frame):
        # What was sent before a break may still arrive: a frozen receiver finds it in its socket.
        if not self.broken and not self.world.misbehaves(0.005):
            for _ in range(1 + self.world.misbehaves(0.02)):
                self.receiver.later(self.world.delay_s(), partial(self._land, frame))
            # The worst moment for a fault: all is offered, and the sender gives up before the receiver has read it.
            if frame.HasField("commit") and self.world.misbehaves(0.1):
                self.receiver.frozen_until = self.world.now + 0.5
                self.snap()

    def _land(self, frame):
        if frame.HasField("pages"):
            pages = frame.pages
            with self.receiver.landings.writing(frame.attempt, pages.first_page, len(pages.source_pages)) as targets:
                if targets is None:
                    return
                layers = layers_of(pages, self.world.layers)
                self.world.tally["layer_frames"] += 0 < pages.layer_count < self.world.layers
                for ours, theirs in zip(
                    self.receiver.runner.memory[layers], self.sender.runner.memory[layers], strict=True
                ):
                    for source, target in zip(pages.source_pages, targets, strict=True):
                        ours[target] = list(theirs[source])
            if not lease_holds(self.sender.leases.table, pages.lease):
                frame = close_frame(frame.attempt, Failure.CAUSE_HANDOFF, "the lease ended")
        self.receiver_end.deliver(frame)


class Router:
    def __init__(self, world):
        self.world = world
        self.id = f"router-{len(world.routers)}"
        self.alive = True
        self.dispatcher = Dispatcher(self.id, Fleet("model"), 60.0, partial(world.rng.getrandbits, 64))
        self._tick_due = False

    def later(self, delay_s, action):
        self.world.later(delay_s, lambda: self.alive and action())

    def attach(self, node):
        if node.alive:
            node.later(0, lambda: self.alive and node.alive and Stream(self.world, self, node))

    def on_frame(self, stream, frame):
        self.dispatcher.on_frame(stream.node.member.id, stream, frame, self.world.now)
        self.tick_soon()

    def lose(self, node):
        self.dispatcher.on_node_lost(node.member.id, self.world.now)
        self.later(0.25, partial(self.attach, node))
        self.tick_soon()

    def tick_soon(self):
        if not self._tick_due:
            self._tick_due = True
            self.later(0.5, self._tick)

    def die(self):
        self.alive = False
        self.world.cut(self)

    def _tick(self):
        self._tick_due = False
        self.dispatcher.tick(self.world.now)
        if any(client.router is self and client.waits for client in self.world.clients):
            self.tick_soon()
