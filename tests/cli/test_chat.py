import os

from baton.proto import inference_pb2 as pb
from tests.cli.commands import baton
from tests.client.scripted_router import reply_text
from tests.gateway.served import served_gateway


def last_conversation(gateway):
    return [(message.role, message.content) for message in gateway.router.last_request.chat.messages]


async def test_chat_answers_an_argument_or_a_pipe():
    async with served_gateway() as gateway:
        result = await baton("chat", "--url", gateway.url, "--max-tokens=3", "--system=be brief", "hello")
        assert (result.returncode, result.stdout) == (0, reply_text(3) + "\n")
        assert last_conversation(gateway) == [("system", "be brief"), ("user", "hello")]
        await baton("chat", "--url", gateway.url, input="two\nlines\n")
        assert last_conversation(gateway) == [("user", "two\nlines")]


async def test_chat_at_a_terminal_keeps_the_conversation():
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"one\n\ntwo\n\x04")
    async with served_gateway() as gateway:
        result = await baton("chat", "--url", gateway.url, "--max-tokens=2", stdin=terminal)
    os.close(keyboard)
    os.close(terminal)
    assert result.returncode == 0
    assert last_conversation(gateway) == [("user", "one"), ("assistant", reply_text(2)), ("user", "two")]


async def test_chat_fails_with_the_servers_reason():
    async with served_gateway() as gateway:
        for position in (-1, 2):
            gateway.router.error = pb.Error(code=pb.ERROR_CODE_UNAVAILABLE, message="no node")
            gateway.router.error_at = position
            result = await baton("chat", "--url", gateway.url, "hello")
            (line,) = result.stderr.splitlines()
            assert result.returncode == 1 and "no node" in line
