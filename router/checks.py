"""What can be refused of a request without knowing the model."""

from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb
from baton.router.limits import check_size
from baton.router.media.inputs import chat_inputs, media_field, media_inputs
from baton.router.sampling import check_sampling

MAX_RID_CHARACTERS = 256
MAX_SALT_CHARACTERS = 1024
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_LISTED_TOKENS = 1024
MAX_MESSAGES = 10_000
MAX_PROMPT_BYTES = 8 * 2**20
MAX_EMBEDS_BYTES = 40 * 2**20
MAX_PRIORITY = 100
MAX_CHOICES = 128


def wants_no_token(request: pb.GenerateRequest) -> bool:
    """Whether the work ends with the prompt, and so needs no decode node."""
    params = request.sampling_params
    return request.HasField("task") or (not params.max_new_tokens and params.HasField("max_new_tokens"))


def prompt_field(request: pb.GenerateRequest) -> str:
    return "messages" if request.HasField("chat") else request.WhichOneof("prompt") or "prompt"


def check_request(request: pb.GenerateRequest) -> None:
    _check_prompt(request)
    check_ending(request.sampling_params)
    check_sampling(request)
    _check_reports(request)
    check_size("rid", len(request.rid), MAX_RID_CHARACTERS, "characters")
    check_size("cache_salt", len(request.cache_salt), MAX_SALT_CHARACTERS, "characters")
    if abs(request.priority) > MAX_PRIORITY:
        message = f"priority must be from {-MAX_PRIORITY} to {MAX_PRIORITY}, not {request.priority}"
        raise RequestError(message, "priority")
    if request.sampling_params.n > MAX_CHOICES:
        raise RequestError(f"n must be at most {MAX_CHOICES}, not {request.sampling_params.n}", "n")
    if request.HasField("session_params"):
        _check_session(request)
    if request.HasField("resume"):
        _check_resume(request)


def check_chat(chat: pb.Chat) -> None:
    if not chat.messages:
        raise RequestError("the prompt is empty: messages has nothing in it", "messages")
    check_size("messages", len(chat.messages), MAX_MESSAGES, "items")
    if (size := chat.ByteSize()) > MAX_PROMPT_BYTES:  # files have a limit of their own
        check_size("messages", size - sum(len(each.data) for each in chat_inputs(chat)), MAX_PROMPT_BYTES, "bytes")
    for index, message in enumerate(chat.messages):
        if not message.role:
            raise RequestError(f"messages[{index}] has no role", "role")


def check_ending(params: pb.SamplingParams) -> None:
    for name, count in (("max_new_tokens", params.max_new_tokens), ("min_new_tokens", params.min_new_tokens)):
        if count < 0:
            raise RequestError(f"{name} must be at least 0, not {count}", name)
    check_size("stop_token_ids", len(params.stop_token_ids), MAX_STOP_TOKEN_IDS, "ids")
    check_size("stop", len(params.stop), MAX_STOP_STRINGS, "strings")
    for index, stop in enumerate(params.stop):
        if not 1 <= len(stop) <= MAX_STOP_CHARACTERS:
            message = f"stop[{index}] must have from 1 to {MAX_STOP_CHARACTERS} characters, not {len(stop)}"
            raise RequestError(message, "stop")


def _check_prompt(request: pb.GenerateRequest) -> None:
    kind = request.WhichOneof("prompt")
    if kind is None:
        raise RequestError("the request has no prompt: give text, chat, input_ids or input_embeds", "prompt")
    if suffix := request.suffix:
        if kind != "text":
            raise RequestError("suffix needs a prompt that is text", "suffix")
        check_size("suffix", len(suffix.encode()), MAX_PROMPT_BYTES, "bytes")
    if request.media and (suffix or kind not in ("text", "input_ids")):
        raise RequestError("media goes with a prompt of text or input_ids alone; messages hold their own", "media")
    if kind == "chat":
        check_chat(request.chat)
    elif kind == "input_embeds":
        _check_embeds(request)
    elif kind == "pair":
        check_size("pair", request.pair.ByteSize(), MAX_PROMPT_BYTES, "bytes")
        if not request.HasField("task"):
            raise RequestError("a pair of texts needs a task, such as classify", "pair")
    elif text := request.text:
        check_size("text", len(text.encode()), MAX_PROMPT_BYTES, "bytes")
    elif not (request.input_ids.ids or suffix or request.session_params.rid):
        raise RequestError(f"the prompt is empty: {kind} has nothing in it", kind)


def _check_embeds(request: pb.GenerateRequest) -> None:
    columns, size = request.input_embeds.columns, len(request.input_embeds.data)
    check_size("input_embeds", size, MAX_EMBEDS_BYTES, "bytes")
    if not (columns and size) or size % (4 * columns):
        message = f"input_embeds must hold one or more rows of {columns} float32 numbers, not {size} bytes"
        raise RequestError(message, "input_embeds")
    for name, given in (("echo", request.echo), ("logprob_start_len", request.HasField("logprob_start_len"))):
        if given:
            raise RequestError(f"{name} needs a prompt of tokens, and input_embeds has none", name)


def _check_reports(request: pb.GenerateRequest) -> None:
    if request.return_logprob:
        check_size("token_ids_logprob", len(request.token_ids_logprob), MAX_LISTED_TOKENS, "ids")
    elif request.token_ids_logprob:
        raise RequestError("token_ids_logprob needs return_logprob", "token_ids_logprob")
    elif request.HasField("logprob_start_len"):
        raise RequestError("logprob_start_len needs return_logprob", "logprob_start_len")


def _check_session(request: pb.GenerateRequest) -> None:
    session = request.session_params
    if not session.id:
        raise RequestError("session_params needs the session's id", "session_params")
    if request.sampling_params.n > 1:
        raise RequestError("n must be 1 in a session; several requests may continue the same one", "n")
    if (kind := request.WhichOneof("prompt")) in ("input_embeds", "pair"):
        raise RequestError(f"a session takes text, chat or input_ids, not {kind}", kind)
    if media_inputs(request):
        advice = "send the whole conversation, whose earlier turns the cache still holds"
        raise RequestError(f"a session takes no images or audio; {advice}", media_field(request))


def _check_resume(request: pb.GenerateRequest) -> None:
    resume, earlier, params = request.resume, request.resume.accepted, request.sampling_params
    if not earlier.rid:
        raise RequestError("resume needs the `accepted` record of the request's first event", "accepted")
    check_size("rid", len(earlier.rid), MAX_RID_CHARACTERS, "characters")
    if request.rid and request.rid != earlier.rid:
        raise RequestError(f"rid is {request.rid!r}, but was accepted as {earlier.rid!r}", "rid")
    for name in ("seed", "max_new_tokens"):
        asked, accepted = getattr(params, name), getattr(earlier, name)
        if params.HasField(name) and asked != accepted:
            raise RequestError(f"{name} is {asked}, but was accepted as {accepted}", name)
    _check_resumed_choices(resume, params.n)
    length = max([len(resume.output_ids), *(len(choice.output_ids) for choice in resume.choices)])
    if length >= (1 if wants_no_token(request) else earlier.max_new_tokens):
        message = f"the reply has ended: it has {length} of at most {earlier.max_new_tokens} tokens"
        raise RequestError(message, "output_ids")
    if resume.cached_tokens > earlier.prompt_tokens:
        message = f"cached_tokens is {resume.cached_tokens}, but the prompt has {earlier.prompt_tokens} tokens"
        raise RequestError(message, "cached_tokens")


def _check_resumed_choices(resume: pb.Resume, n: int) -> None:
    if n <= 1:
        if resume.choices:
            raise RequestError("resume takes choices only with n above 1", "choices")
        return
    if resume.output_ids or resume.text_length:
        raise RequestError("with n above 1, resume takes output_ids and text_length in choices", "output_ids")
    check_size("choices", len(resume.choices), n, "items")
    indices = {choice.index for choice in resume.choices}
    if not indices or len(indices) < len(resume.choices) or max(indices) >= n:
        raise RequestError(f"resume must list each unfinished choice once, by an index below {n}", "choices")
