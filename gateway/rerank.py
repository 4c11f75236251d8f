"""Reranking with a cross-encoder. Clients agree on the request, but SGLang's reply differs from Cohere's and Jina's."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

from baton.cluster.errors import RequestError
from baton.gateway.fields import Count, Fields, Neutral
from baton.gateway.reply import Call, Json
from baton.gateway.tasks import TaskReply, TaskRequest, meta_info, model_and_usage
from baton.proto import inference_pb2 as pb

NAMES = {"pair": "documents"}


class Document(Fields):
    text: str


class RerankRequest(TaskRequest, kw_only=True):
    query: str
    documents: list[str | dict[str, Any]]
    # 0 keeps all.
    top_n: Count = 0
    return_documents: bool = True

    unsupported: ClassVar[Neutral] = {
        **TaskRequest.unsupported,
        "rank_fields": (["text"],),
        "max_chunks_per_doc": (),
        "max_tokens_per_doc": (),
        "instruct": (),
    }


class Ranking(TaskReply):
    """SGLang's reply: a list, with each document's logit."""

    def __init__(self, documents: list[str], top_n: int, return_documents: bool) -> None:
        self.documents = documents
        self.top_n = top_n
        self.return_documents = return_documents

    def best(self, events: tuple[pb.GenerateEvent, ...]) -> Iterator[tuple[int, float]]:
        """Indices and logits. Equals keep their order."""
        if (labels := len(events[0].result)) != 1:
            raise RequestError(f"Reranking needs a model with one output, and this one has {labels} labels.", "model")
        ranked = sorted(enumerate(event.result[0] for event in events), key=lambda entry: -entry[1])
        yield from ranked[: self.top_n or None]

    def body(self, events: tuple[pb.GenerateEvent, ...]) -> Any:
        return [
            {"index": index, "score": logit, "meta_info": meta_info(events[index])}
            | ({"document": self.documents[index]} if self.return_documents else {})
            for index, logit in self.best(events)
        ]


class CohereRanking(Ranking):
    """The reply of Cohere, Jina and vLLM: an object, with scores from 0 to 1."""

    def body(self, events: tuple[pb.GenerateEvent, ...]) -> Json:
        results = [
            {"index": index, "relevance_score": _sigmoid(logit)}
            | ({"document": {"text": self.documents[index]}} if self.return_documents else {})
            for index, logit in self.best(events)
        ]
        rid = events[0].accepted.rid.removesuffix("-0" if len(events) > 1 else "")
        return {"id": rid, "results": results, **model_and_usage(events)}


def translate(body: Any, reply: type[Ranking] = Ranking) -> Call:
    fields = RerankRequest.parse(body)
    if not fields.query:
        raise RequestError("query is empty.", "query")
    shared = pb.GenerateRequest(pair=pb.TextPair(first=fields.query), classify=pb.Classify())
    requests = fields.batch(shared, len(fields.documents), "documents")
    texts = [
        document if isinstance(document, str) else Document.parse(document, f"documents[{index}]").text
        for index, document in enumerate(fields.documents)
    ]
    for request, text in zip(requests, texts, strict=True):
        request.pair.second = text
    return fields.call(requests, reply(texts, fields.top_n, fields.return_documents), NAMES)


def translate_cohere(body: Any) -> Call:
    return translate(body, CohereRanking)


def _sigmoid(logit: float) -> float:
    return math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit)))  # neither power can overflow
