"""/replay: a request as a dump holds it, and its answers in the same terms."""

from typing import Any

from baton.cluster.dump_format import Answer, finish_name, request_from_json, split_token_ids
from baton.cluster.errors import RequestError
from baton.gateway.conversation import check_template_kwargs, children
from baton.gateway.reply import Call, Json, Reply
from baton.proto import inference_pb2 as pb

# Protobuf reads JSON ten times slower than the other routes do. A router's longest lists fit in this.
MAX_VALUES = 100_000


class _Answers(Reply):
    def whole(self, *events: pb.GenerateEvent) -> Any:
        answers = [
            Answer(index, finish_name(event.finish), event.text, event.token_ids[:], [*event.result])
            for index, event in enumerate(events)
        ]
        return {"answers": answers}


def translate(body: Any) -> Call:
    if isinstance(body, dict):
        _check_size(body)
    request = request_from_json(body)
    if request.HasField("resume"):
        raise RequestError("A replay starts at the beginning, so it takes no resume.", "resume")
    return Call(request, _Answers(), stream=False, names={})


def _check_size(body: Json) -> None:
    if isinstance(chat := body.get("chat"), dict):
        for name in ("chat_template_kwargs", "chatTemplateKwargs"):  # protobuf takes both
            check_template_kwargs(chat.get(name))
    level, values = [split_token_ids(body)[0]], 0
    while level := children(level):
        if (values := values + len(level)) > MAX_VALUES:
            raise RequestError(f"The request has more than {MAX_VALUES} values beside the prompt's token ids.")
