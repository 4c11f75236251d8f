from baton.proto.cluster_pb2 import ROLE_DECODE
from baton.proto.node_pb2 import Job
from tests.simulation.clients import Client
from tests.simulation.world import World

TURNS, OPENING, NEW_TEXT, REPLY = 10, 8, 2, 2


def test_a_conversation_that_always_crosses_the_hand_off_computes_and_sends_each_page_once():
    for seed in range(3):
        world, history = World(seed, calm=True), [1] * OPENING
        world._add_node(ROLE_DECODE)
        for node in world.nodes.values():
            node.member.capacity.shares_prefixes = True
            node.worker.borrower._always = True
        world.run()
        for turn in range(TURNS):
            history += [turn % 5] * NEW_TEXT
            client = Client(world, Job(tokens=history, prompt_length=len(history), max_length=len(history) + REPLY))
            world.clients.append(client)
            world.later(1, client.start)
            world.run()
            history += client.choices[0].tokens
        loads = [(node.member.role, node.member.load) for node in world.nodes.values()]
        [home] = [load for role, load in loads if role == ROLE_DECODE and load.kv_tokens_received]
        # A turn's first page is partly the last reply's, whose last token no node has computed.
        most = OPENING + TURNS * (NEW_TEXT + world.page_size)
        assert not home.prompt_tokens_computed and TURNS * NEW_TEXT <= home.kv_tokens_received <= most
        assert sum(load.prompt_tokens_computed for _, load in loads) <= most
