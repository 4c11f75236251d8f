"""Several events of one choice, as one event."""

from collections.abc import Iterable

from baton.proto import inference_pb2 as pb


class Merge:
    """Grows `first` in place. MergeFrom appends to lists but overwrites strings and bytes, so those are joined here."""

    def __init__(self, first: pb.GenerateEvent) -> None:
        self._event = first
        self._text_offset = first.text_offset
        self._texts = [first.text]
        self._reasoning = [first.reasoning_text]
        self._hidden_states = [first.hidden_states.data]

    def add(self, event: pb.GenerateEvent) -> None:
        self._texts.append(event.text)
        if event.reasoning_text:
            self._reasoning.append(event.reasoning_text)
        if event.HasField("hidden_states"):
            self._hidden_states.append(event.hidden_states.data)
        self._event.MergeFrom(event)

    def event(self) -> pb.GenerateEvent:
        """All so far, with one piece for each tool call, and the last weight version."""
        event = self._event
        event.text, event.text_offset = "".join(self._texts), self._text_offset
        event.reasoning_text = "".join(self._reasoning)
        if event.HasField("hidden_states"):
            event.hidden_states.data = b"".join(self._hidden_states)
        if len(event.tool_calls) > 1:
            calls = _join_calls(event.tool_calls)
            event.ClearField("tool_calls")
            event.tool_calls.extend(calls)
        return event


def token_steps(event: pb.GenerateEvent) -> list[str]:
    """The weight version of each token, for an event as the client gives it."""
    return [event.weight_version] * len(event.token_ids)


def _join_calls(pieces: Iterable[pb.ToolCall]) -> list[pb.ToolCall]:
    calls: dict[int, list[pb.ToolCall]] = {}
    for piece in pieces:
        calls.setdefault(piece.index, []).append(piece)
    return [
        pb.ToolCall(index=index, id=call[0].id, name=call[0].name, arguments="".join(each.arguments for each in call))
        for index, call in calls.items()
    ]
