"""A request's images and clips, wherever it holds them."""

from baton.proto import inference_pb2 as pb
from baton.proto.media_pb2 import MEDIA_KIND_AUDIO, MEDIA_KIND_IMAGE, MediaInput

KIND_NAMES = {MEDIA_KIND_IMAGE: "image", MEDIA_KIND_AUDIO: "audio"}


def media_inputs(request: pb.GenerateRequest | pb.TokenizeRequest) -> list[MediaInput]:
    if request.HasField("chat"):
        return chat_inputs(request.chat)
    return request.media[:] if isinstance(request, pb.GenerateRequest) else []


def chat_inputs(chat: pb.Chat) -> list[MediaInput]:
    return [part.input for message in chat.messages for part in message.media]


def media_field(request: pb.GenerateRequest | pb.TokenizeRequest) -> str:
    return "messages" if request.HasField("chat") else "media"
