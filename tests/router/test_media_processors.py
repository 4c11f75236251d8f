"""A job's token ids and its encoder's inputs, against Transformers' own processors."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import safetensors.numpy
import transformers

from baton.client.options import build_request
from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb
from baton.router.limits import Limits
from baton.router.media.inputs import media_inputs
from baton.router.media.processor import FileLimits
from baton.router.media.worker import File, encode
from baton.router.prompt_keys import PromptKeys
from tests.router.media_models import image_file, picture, smolvlm_folder, sound_file, tones, write_processor
from tests.router.text_models import quick_intake

LIMITS = Limits(vocab_size=50_000, context_length=8192, kv_tokens=8192)
QUESTION = {"type": "text", "text": "the cat sat"}


@cache
def model(family):
    if family == "smolvlm":
        return quick_intake(smolvlm_folder()), transformers.AutoProcessor.from_pretrained(smolvlm_folder())
    with TemporaryDirectory() as folder:
        reference = write_processor(family, Path(folder))
        return quick_intake(Path(folder)), reference


def prepare(family, prompt, limits=LIMITS, **options):
    intake, request = model(family)[0], build_request(prompt, options)
    files = [File(each.data, each.low_detail) for each in media_inputs(request)]
    return intake.prepare(request, limits, [encode(intake.media.processor, f, FileLimits(10**7, 30)) for f in files])


def conversation(first, second):
    return [
        {"role": "user", "content": [first, QUESTION]},
        {"role": "assistant", "content": "a cat"},
        {"role": "user", "content": [QUESTION, second, QUESTION]},
    ]


def image_part(image, detail="auto"):
    return {"type": "image_url", "image_url": {"url": image_file(image, "BMP"), "detail": detail}}


def expect(family, kind, **inputs):
    reference = model(family)[1]
    chat = conversation({"type": kind}, {"type": kind})
    return reference(text=[reference.apply_chat_template(chat, add_generation_prompt=True)], **inputs)


def normalised(media):
    """[tiles, 3, height, width]"""
    tensors = safetensors.numpy.load(media.tensors)
    return ((tensors["pixels"] - tensors["mean"]) / tensors["std"]).transpose(0, 3, 1, 2)


def assert_tokens(family, job, expected):
    assert job.tokens == list(expected["input_ids"][0])
    intake = model(family)[0]
    [placeholder] = intake.tokenizer.encode(intake.media.processor.placeholder, add_special_tokens=False)
    filled = [at for media in job.media for run in media.runs for at in range(run.start, run.start + run.length)]
    assert filled == [at for at, token in enumerate(job.tokens) if token == placeholder]


@pytest.mark.parametrize(
    ("sizes", "detail"),
    [([(333, 200), (7, 900)], "auto"), ([(2300, 577), (1, 1)], "high"), ([(90, 61), (9, 9)], "low")],
)
def test_smolvlm_gets_the_tokens_and_tiles_of_transformers(sizes, detail):
    images = [picture(*size) for size in sizes]
    job = prepare("smolvlm", conversation(*(image_part(image, detail) for image in images))).job
    expected = expect("smolvlm", "image", images=[images], do_image_splitting=detail != "low")
    assert_tokens("smolvlm", job, expected)
    tiles = np.concatenate([normalised(media) for media in job.media])
    assert np.abs(tiles - np.asarray(expected["pixel_values"][0])).max() < 1e-6
    assert np.all(expected["pixel_attention_mask"])


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize(
    ("sizes", "detail"),
    [([(333, 200), (5, 9)], "auto"), ([(900, 700), (10, 1990)], "auto"), ([(600, 580), (70, 42)], "low")],
)
def test_qwen_gets_the_tokens_grids_and_patches_of_transformers(family, sizes, detail):
    images, theirs = [picture(*size) for size in sizes], model(family)[1].image_processor
    job = prepare(family, conversation(*(image_part(image, detail) for image in images))).job
    budget = {"shortest_edge": theirs.size["shortest_edge"], "longest_edge": (512 if detail == "low" else 600) ** 2}
    expected = expect(family, "image", images=images, size=budget)
    assert_tokens(family, job, expected)
    grids = [media.grid for media in job.media]
    assert [[1, 2 * rows, 2 * columns] for _, rows, columns in grids] == np.asarray(expected["image_grid_thw"]).tolist()
    side, patches = theirs.patch_size, []
    for media, (_, rows, columns) in zip(job.media, grids, strict=True):
        squares = normalised(media).reshape(3, rows, 2, side, columns, 2, side).transpose(1, 4, 2, 5, 0, 3, 6)
        patches.append(squares.reshape(-1, 3, 1, side, side).repeat(2, axis=2).reshape(4 * rows * columns, -1))
    assert np.abs(np.concatenate(patches) - np.asarray(expected["pixel_values"])).max() < 1e-6


@pytest.mark.parametrize("lengths", [(16000, 321), (480_000, 5281), (641, 1120)])
def test_qwen2_audio_gets_the_tokens_and_features_of_transformers(lengths):
    noise = np.random.default_rng(0).normal(0, 0.05, 480_000).astype(np.float32)
    clips = [tones(length / 16000) + noise[:length] for length in lengths]
    parts = [{"type": "input_audio", "input_audio": {"data": sound_file(clip, subtype="FLOAT")}} for clip in clips]
    job = prepare("qwen2_audio", conversation(*parts)).job
    expected = expect("qwen2_audio", "audio", audio=clips, sampling_rate=16000)
    assert_tokens("qwen2_audio", job, expected)
    for media, features, mask in zip(
        job.media, expected["input_features"], expected["feature_attention_mask"], strict=True
    ):
        tensors = safetensors.numpy.load(media.tensors)
        assert np.abs(tensors["features"] - features).max() < 1e-4 and tensors["frames"].tolist() == [sum(mask)]


def test_a_prompt_may_be_text_or_token_ids_expanded_or_not():
    files, text = [image_file(picture(60, 90)), image_file(picture(200, 60))], "a<|image_pad|>b<|image_pad|>"
    job = prepare("qwen2_5_vl", text, image_data=files).job
    for tokens in (model("qwen2_5_vl")[0].tokenizer.encode(text), job.tokens[:]):
        same = prepare("qwen2_5_vl", tokens, image_data=files).job
        assert (same.tokens, same.media) == (job.tokens, job.media)
    for prompt, cause in (("a", "has 0 of"), (text * 2, "has 4 of"), (job.tokens[:-1], "has 19 of")):
        with pytest.raises(RequestError, match=cause):
            prepare("qwen2_5_vl", prompt, image_data=files)


def test_the_context_check_counts_the_expanded_tokens():
    limits, file = Limits(vocab_size=512, context_length=100, kv_tokens=100), image_file(picture(280, 252))
    assert (
        prepare("qwen2_5_vl", "<|image_pad|>", limits, image_data=file, max_new_tokens=10).accepted.prompt_tokens == 90
    )
    for image, new_tokens in ((file, 11), (image_file(picture(280, 280)), None)):
        with pytest.raises(RequestError, match="tokens with its media") as caught:
            prepare("qwen2_5_vl", "<|image_pad|>", limits, image_data=image, max_new_tokens=new_tokens)
        assert caught.value.code == pb.ERROR_CODE_CONTEXT_LENGTH_EXCEEDED


def test_page_keys_part_where_the_pixels_do_and_not_where_only_the_file_does():
    tokens = [5] * 9 + model("qwen2_5_vl")[0].tokenizer.encode("<|image_pad|>") + [6] * 12
    dotted = picture(56, 56)
    dotted.putpixel((55, 55), (1, 2, 3))

    def keys(image, format="PNG"):
        return PromptKeys(prepare("qwen2_5_vl", tokens, image_data=image_file(image, format)).job).reusable(4)

    first = keys(picture(56, 56))
    assert keys(picture(56, 56), "BMP") == first
    assert [a == b for a, b in zip(first, keys(dotted), strict=True)] == [True] * 2 + [False] * 4
    # The keys of a journal that has grown are those of the whole.
    job = prepare("qwen2_5_vl", tokens, image_data=image_file(picture(56, 56))).job
    (grown := PromptKeys(job)).reusable(4)
    job.tokens.extend([7] * 9)
    assert grown.reusable(4) == PromptKeys(job).reusable(4) and len(grown.reusable(4)) == 8


def test_a_request_resumes_only_with_the_images_that_were_accepted():
    first, other = (image_file(picture(56, 56, seed)) for seed in (0, 1))
    begun = prepare("qwen2_5_vl", "<|image_pad|>", image_data=first)
    resumed = pb.GenerateRequest(text="<|image_pad|>", resume={"accepted": begun.accepted, "output_ids": [9]})
    job = prepare("qwen2_5_vl", resumed, image_data=first).job
    assert (job.tokens, job.media) == ([*begun.job.tokens, 9], begun.job.media)
    with pytest.raises(RequestError, match="not those that were accepted"):
        prepare("qwen2_5_vl", resumed, image_data=other)


def test_images_stay_in_a_chat_whose_tools_are_written_as_text():
    part, call = image_part(picture(56, 56)), {"id": "c", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [part, QUESTION]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": [image_part(picture(84, 56))]},
    ]
    prepared = prepare("qwen2_5_vl", messages, tools=[{"name": "look"}])
    assert [media.grid for media in prepared.job.media] == [[1, 2, 2], [1, 2, 3]]
    assert "<tool_response>\n<|vision_start|><|image_pad|>" in prepared.chat.text
