"""SGLang's /v1/score: how likely each label is to follow a query and an item."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta

from baton.cluster.errors import RequestError
from baton.gateway.fields import MAX_LIST_ITEMS, Int64, Neutral, set_prompt, split_prompts
from baton.gateway.reply import Call, Json
from baton.gateway.tasks import TaskReply, TaskRequest, model_and_usage
from baton.proto import inference_pb2 as pb

NAMES = {"text": "items", "input_ids": "items"}


class ScoreRequest(TaskRequest, kw_only=True):
    query: str | list[Int64] = ""
    items: str | list[str | Int64 | list[Int64]]
    label_token_ids: Annotated[list[Int64], Meta(max_length=MAX_LIST_ITEMS)]
    apply_softmax: bool = False
    item_first: bool = False

    unsupported: ClassVar[Neutral] = {**TaskRequest.unsupported, "return_pooled_hidden_states": (False,)}


class ScoreReply(TaskReply):
    def body(self, events: tuple[pb.GenerateEvent, ...]) -> Json:
        return {"object": "scoring", "scores": [event.result[:] for event in events], **model_and_usage(events)}


def translate(body: Any) -> Call:
    fields = ScoreRequest.parse(body)
    query, items = fields.query, split_prompts(fields.items) if fields.items != [] else []
    shared = pb.GenerateRequest(
        score=pb.Score(label_token_ids=fields.label_token_ids, apply_softmax=fields.apply_softmax)
    )
    set_prompt(shared, query, "query")  # so that the limit on what a batch repeats counts it
    requests = fields.batch(shared, len(items), "items")
    for request, item in zip(requests, items, strict=True):
        if query and type(item) is not type(query):
            raise RequestError("query and items must both be text, or both be token ids.", "items")
        request.ClearField("prompt")
        set_prompt(request, item if not query else item + query if fields.item_first else query + item, "items")
    return fields.call(requests, ScoreReply(), NAMES)
