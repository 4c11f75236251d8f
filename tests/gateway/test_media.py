"""Images and audio, from the bodies that clients write to the router's messages."""

import base64

import pytest

from baton.client.options import build_request
from baton.cluster.dump_format import request_from_json, request_to_json
from baton.cluster.errors import RequestError
from baton.gateway import chat, native, responses
from baton.proto import inference_pb2 as pb
from baton.proto.media_pb2 import MEDIA_KIND_AUDIO, MEDIA_KIND_IMAGE, MediaInput

FILE = bytes(range(256))
DIGITS = base64.b64encode(FILE).decode()
# Nothing here fetches it.
URL = "https://pictures.example/cat.png"
IMAGE, LINK = MediaInput(kind=MEDIA_KIND_IMAGE, data=FILE), MediaInput(kind=MEDIA_KIND_IMAGE, url=URL)
CLIP = MediaInput(kind=MEDIA_KIND_AUDIO, data=FILE)
AUDIO_PART = {"type": "input_audio", "input_audio": {"data": DIGITS, "format": "wav"}}


def said(*parts, **fields):
    return {"messages": [{"role": "user", "content": list(parts)}], **fields}


def image(source):
    return {"type": "image_url", "image_url": source}


def test_chat_responses_and_the_python_client_keep_parts_in_order():
    text, data_url = {"type": "text", "text": "a"}, f"data:image/png;base64,{DIGITS}"
    body = said(image({"url": data_url, "detail": None}), text, image({"url": URL, "detail": "low"}), AUDIO_PART, text)
    low = MediaInput(kind=MEDIA_KIND_IMAGE, url=URL, low_detail=True)
    media = [{"input": IMAGE}, {"input": low, "after_texts": 1}, {"input": CLIP, "after_texts": 1}]
    expected = [pb.ChatMessage(role="user", parts=["a", "a"], media=media)]
    assert (request := chat.translate(body).request).chat.messages == expected
    assert build_request(body["messages"], {}).chat.messages == expected
    assert request_from_json(request_to_json(request)) == request

    text = {"type": "input_text", "text": "a"}
    first = {"type": "input_image", "image_url": data_url, "detail": "auto", "file_id": None}
    parts = [first, text, first | {"image_url": URL, "detail": "low"}, AUDIO_PART, text]
    assert responses.translate({"input": [{"role": "user", "content": parts}]}).request.chat.messages == expected


@pytest.mark.parametrize(
    "source",
    [
        DIGITS,
        DIGITS.rstrip("="),
        base64.urlsafe_b64encode(FILE).decode(),
        base64.encodebytes(FILE).decode().replace("\n", "\r\n"),
        f" DATA:image/JPG; Base64,{DIGITS}\n",
        f"data:application/octet-stream;name=cat.png;base64,{DIGITS}",
        {"url": DIGITS, "detail": "auto"},
        [DIGITS],
    ],
    ids=range(8),
)
def test_base64_is_read_however_it_is_written(source):
    assert native.translate({"text": "a", "image_data": source}).request.media == [IMAGE]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"text": "a", "image_data": [DIGITS, URL], "modalities": ["multi-images"]}, [[IMAGE, LINK]]),
        ({"input_ids": [1, 2], "audio_data": DIGITS, "image_data": None}, [[CLIP]]),
        ({"text": "a", "image_data": [], "audio_data": []}, [[]]),
        ({"text": ["a", "b"], "image_data": URL}, [[LINK], [LINK]]),
        ({"text": ["a", "b"], "image_data": [DIGITS, URL], "modalities": ["image", "image"]}, [[IMAGE], [LINK]]),
        ({"input_ids": [[1], [2], [3]], "image_data": [[DIGITS, URL], None, []]}, [[IMAGE, LINK], [], []]),
        ({"text": ["a"], "image_data": [[DIGITS, URL]]}, [[IMAGE, LINK]]),
    ],
)
def test_generate_gives_each_prompt_its_files(fields, expected):
    assert [request.media for request in native.translate(fields).requests] == expected


@pytest.mark.parametrize(
    ("route", "body", "param", "cause"),
    [
        (native, {"text": "a", "image_data": "pictures/cat.png"}, "image_data", "A path is never read"),
        (native, {"text": "a", "audio_data": "file:///clips/a.wav"}, "audio_data", "A path is never read"),
        (native, {"text": "a", "image_data": "é"}, "image_data", "must be base64"),
        (native, {"text": "a", "image_data": f"{DIGITS[:8]}é{DIGITS[8:]}"}, "image_data", "must be base64"),
        (native, {"text": "a", "image_data": [7]}, "image_data", "image_data"),
        (native, {"text": ["a", "b"], "image_data": [URL]}, "image_data", "there are 2 prompts"),
        (native, {"text": "a", "video_data": URL}, "video_data", "not supported"),
        (chat, said(image({"url": URL, "detail": "tiny"})), "messages[0].content[0].image_url", "auto, low"),
        (chat, said({"type": "video_url", "video_url": {"url": URL}}), "messages[0].content[0].type", "image_url"),
        (chat, said(image(URL), mm_processor_kwargs={"max_pixels": 9}), "mm_processor_kwargs", "not supported"),
        (
            responses,
            {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "file-1"}]}]},
            "input[0].content[0].file_id",
            "not supported",
        ),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(route, body, param, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        route.translate(body)
    assert caught.value.param == param
