"""Tiny Qwens of images and audio, from a file in a request to Transformers' tokens, through hand-offs and kills."""

import base64
import os
import signal

import openai
import pytest
import torch

from tests.e2e.calls import ADMIN_KEY, body, exact, generate, idle_nodes, logprobs, post, stream, total
from tests.e2e.rollouts import change
from tests.e2e.test_failover import router_metric
from tests.models.tiny_media import tiny_media_model
from tests.router.media_models import data_url, image_file, picture, sound_file, tones, write_processor
from tests.running import running_cluster

FLAGS = ["--deterministic", "--device=cpu", "--kv-tokens=4096", "--no-restart", f"--admin-key={ADMIN_KEY}"]


class Asker:
    """Writes a question about some files in each form: for Transformers, for /generate and for OpenAI's client."""

    def __init__(self, family, folder):
        self.processor, self.is_audio = write_processor(family, folder), family == "qwen2_audio"
        tokens = {"audio_token_index": "<|AUDIO|>"} if self.is_audio else {"image_token_id": "<|image_pad|>"}
        ids = {key: self.processor.tokenizer.convert_tokens_to_ids(token) for key, token in tokens.items()}
        self.reference = tiny_media_model(family, folder, **ids)
        if self.is_audio:
            (folder / "chat_template.jinja").write_text(self.processor.chat_template)

    def item(self, size):
        if self.is_audio:
            return sound_file(samples := tones(size / 2 + 0.013), subtype="FLOAT"), samples
        return image_file(image := picture(70 * size, 150, seed=size)), image

    def chat(self, question, *sizes):
        """As the template renders it."""
        parts = [{"type": "audio" if self.is_audio else "image"} for _ in sizes]
        messages = [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]
        return self.processor.apply_chat_template(messages, add_generation_prompt=True)

    def body(self, question, *sizes, new_tokens=6):
        files = [base64.b64encode(self.item(size)[0]).decode() for size in sizes]
        fields = {"text": self.chat(question, *sizes), "audio_data" if self.is_audio else "image_data": files}
        return body([], new_tokens) | {"input_ids": None} | fields

    def messages(self, question, *sizes):
        files = [self.item(size)[0] for size in sizes]
        parts = [
            {"type": "input_audio", "input_audio": {"data": base64.b64encode(file).decode(), "format": "wav"}}
            if self.is_audio
            else {"type": "image_url", "image_url": {"url": data_url(file)}}
            for file in files
        ]
        return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]

    def assert_matches(self, reply, question, *sizes):
        items, output = [self.item(size)[1] for size in sizes], torch.tensor([reply["output_ids"][:-1]])
        given = {"audio": items, "sampling_rate": 16000} if self.is_audio else {"images": items}
        inputs = dict(self.processor(text=self.chat(question, *sizes), **given, return_tensors="pt"))
        prompt_length = inputs["input_ids"].shape[1]
        for key, tail in {
            "input_ids": output,
            "attention_mask": output * 0 + 1,
            "mm_token_type_ids": output * 0,
        }.items():
            if key in inputs:
                inputs[key] = torch.cat([inputs[key], tail], dim=1)
        with torch.inference_mode():
            best = self.reference(**inputs).logits[0, prompt_length - 1 :].log_softmax(-1).max(-1)
        assert (reply["meta_info"]["prompt_tokens"], reply["output_ids"]) == (prompt_length, best.indices.tolist())
        torch.testing.assert_close(torch.tensor(logprobs(reply)), best.values, atol=2e-3, rtol=0)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen2_audio"])
def test_media_survives_the_hand_off_and_the_loss_of_a_node(family, tmp_path):
    (folder := tmp_path / "model").mkdir()
    asker = Asker(family, folder)
    with running_cluster(folder, *FLAGS, "--chunked-prefill-size=24", "--max-media-count=99") as cluster:
        first = generate(cluster, asker.body("the cat", 3, 1))
        asker.assert_matches(first, "the cat", 3, 1)
        with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none") as client:
            asked = {"model": client.models.list().data[0].id, "max_tokens": 1, "temperature": 0, "logprobs": True}
            chat = client.chat.completions.create(messages=asker.messages("the cat", 3, 1), **asked)
        assert chat.choices[0].logprobs.content[0].logprob == logprobs(first)[0]
        second = generate(cluster, asker.body("sat a", 3, 1))
        asker.assert_matches(second, "sat a", 3, 1)
        assert second["meta_info"]["cached_tokens"] >= 32
        assert total(cluster, "decode", "prompt_tokens_computed") == 0

        if family == "qwen3_vl":
            assert_a_failing_encoder_spares_text(cluster, asker, tmp_path / "overflowing")
        if asker.is_audio:
            assert_the_largest_job_is_handed_off(cluster, asker)

        [decode], [prefill] = cluster.nodes("decode"), cluster.nodes("prefill")
        events = stream(cluster, asker.body("b", 2, new_tokens=400))
        next(event for event in events if len(event["output_ids"]) > 3)
        os.kill(decode["pid"], signal.SIGKILL)
        change(cluster, "/set_role", node=prefill["id"], role="decode")
        asker.assert_matches(list(events)[-1], "b", 2)
        assert router_metric(cluster, "baton_router_failovers_total") == 1
        # With no prefill node left, a decode node runs the encoder.
        asker.assert_matches(generate(cluster, asker.body("a", 4)), "a", 4)


def assert_the_largest_job_is_handed_off(cluster, asker):
    """However short a clip is, its features take 1.46 MiB."""
    call = asker.body("", 0.1, new_tokens=2)
    fits, too_many = (call | {"text": "<|AUDIO|>a" * n, "audio_data": call["audio_data"] * n} for n in (87, 88))
    assert len(generate(cluster, fits)["output_ids"]) == 2
    assert total(cluster, "decode", "prompt_tokens_computed") == 0
    assert "audio 88 takes the request past 128 MiB" in post(cluster, "/generate", too_many).text


def assert_a_failing_encoder_spares_text(cluster, asker, folder):
    """An update makes it overflow, and another puts that right."""
    last = ".merger.linear_fc2.weight"
    tensors = asker.reference.state_dict()
    tensors |= {name: torch.full_like(tensor, 3e38) for name, tensor in tensors.items() if name.endswith(last)}
    asker.reference.save_pretrained(folder, state_dict=tensors)
    text = generate(cluster, body(range(40), 4))
    change(cluster, "/update_weights_from_disk", model_path=str(folder))
    refusal = post(cluster, "/generate", asker.body("the cat", 3, 1))
    assert refusal.status_code == 400 and "media item 0 cannot be encoded" in refusal.text
    assert exact(generate(cluster, body(range(40), 4))) == exact(text)
    idle_nodes(cluster)
    change(cluster, "/update_weights_from_disk", model_path=cluster.model)
