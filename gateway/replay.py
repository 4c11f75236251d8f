"""/replay: a request as a dump holds it, and its answers in the same terms."""

from typing import Any

from baton.cluster.dump_format import Answer, finish_name, request_from_json
from baton.cluster.errors import RequestError
from baton.gateway.reply import Call, Reply
from baton.proto import inference_pb2 as pb


class _Answers(Reply):
    def whole(self, *events: pb.GenerateEvent) -> Any:
        answers = [
            Answer(index, finish_name(event.finish), event.text, event.token_ids[:], [*event.result])
            for index, event in enumerate(events)
        ]
        return {"answers": answers}


def translate(body: Any) -> Call:
    request = request_from_json(body)
    if request.HasField("resume"):
        raise RequestError("A replay starts at the beginning, so it takes no resume.", "resume")
    return Call(request, _Answers(), stream=False, names={})
