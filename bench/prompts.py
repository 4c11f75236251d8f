"""Seeded random prompts, and the bodies that carry them."""

from typing import Any

import numpy as np

from baton.bench.workload import Request, Workload

# Short and common, so that after a space each is one token in the usual vocabularies.
WORDS = """
    air arm art bad bag bed big bit box boy bus car cat cup cut day dog dry ear eat egg end eye far fat few fit fly
    fun gas gun hat hit hot ice job key kid law leg low man map mix net new oil old pay pen put red run sea set sit
    sky son sun tax tea top war win back ball bank bird blue boat body book call card city cold dark door face farm
    fire fish food foot game girl gold hair hand head hill home king lake land life line milk moon name park rain
    road rock room salt ship shop snow song star time town tree wall week wind wood word work year
""".split()  # noqa: SIM905


class Prompts:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._own = np.random.default_rng([workload.seed, 0, 0])
        self._generation = 1

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if self._workload.prompt_format == "chat" else "/v1/completions"

    def renew(self) -> None:
        """Gives every block new tokens, so that one load does not find its prefixes cached by the last."""
        self._generation += 1

    def body(self, request: Request) -> dict[str, Any]:
        workload = self._workload
        body = {"model": workload.model, "max_tokens": request.output_len, "temperature": workload.temperature}
        if not workload.allow_eos:
            body["ignore_eos"] = True
        if workload.json_schema is not None:
            form = {"name": "reply", "schema": workload.json_schema}
            body["response_format"] = {"type": "json_schema", "json_schema": form}
        if workload.prompt_format == "ids":
            return body | {"prompt": self._draw(request, workload.vocab_size)}
        text = " ".join([WORDS[index] for index in self._draw(request, len(WORDS))])
        if workload.prompt_format == "text":
            return body | {"prompt": text}
        return body | {"messages": [{"role": "user", "content": text}]}

    def _draw(self, request: Request, choices: int) -> list[int]:
        parts, start = [], 0
        for count, block_id in enumerate(request.block_ids, 1):
            end = min(round(count * request.block_tokens), request.input_len)
            parts.append(np.random.default_rng([self._workload.seed, self._generation, block_id]).random(end - start))
            start = end
        parts.append(self._own.random(request.input_len - start))
        return (np.concatenate(parts) * choices).astype(np.int64).tolist()
