from baton.cluster.outgoing import MESSAGE_WEIGHT, Outgoing


async def test_what_a_slow_reader_misses_is_joined_into_few_messages_of_bounded_size():
    outgoing = Outgoing(list)
    for number in range(2 * MESSAGE_WEIGHT + 1):
        outgoing.message().append(number)
    outgoing.close()
    assert [len(message) async for message in outgoing] == [MESSAGE_WEIGHT, MESSAGE_WEIGHT, 1]
