"""/generate's batches and refusals, in front of a scripted router."""

from array import array

import pytest

from baton.gateway import native
from tests.client.scripted_router import reply_text
from tests.gateway.served import GENERATE, chunks_of, error_of


async def test_a_batch_gives_each_item_its_own_fields_whole_or_streamed(gateway):
    asked = {
        "text": ["a", "b", "c"],
        "rid": "r",
        "sampling_params": [{"max_new_tokens": 3}, {"max_new_tokens": 1}, {"max_new_tokens": 2}],
        "return_logprob": [True, False, None],
        "top_logprobs_num": 2,
    }
    whole = (await gateway.post(GENERATE, **asked)).json()
    assert [reply["text"] for reply in whole] == [reply_text(3), reply_text(1), reply_text(2)]
    assert [reply["meta_info"]["id"] for reply in whole] == ["r_0", "r_1", "r_2"]
    assert ["output_top_logprobs" in reply["meta_info"] for reply in whole] == [True, False, False]
    last = {chunk["index"]: chunk["text"] for chunk in chunks_of(await gateway.post(GENERATE, **asked, stream=True))}
    assert last == {index: reply["text"] for index, reply in enumerate(whole)}
    assert isinstance((await gateway.post(GENERATE, text=["alone"])).json(), list)


def test_the_depth_of_a_list_tells_one_value_from_one_for_each_item():
    def requests(**body):
        return native.translate({"return_logprob": True} | body).requests

    shared = requests(input_ids=[[1], [2, 3]], token_ids_logprob=[7, 8])
    assert [(each.input_ids.ids, each.token_ids_logprob) for each in shared] == [([1], [7, 8]), ([2, 3], [7, 8])]
    own = requests(text=["a", ""], token_ids_logprob=[None, [8]], custom_logit_processor=["p", None])
    assert [(each.token_ids_logprob, each.sampling_params.custom_logit_processor) for each in own] == [
        ([], "p"),
        ([8], ""),
    ]
    assert own[1].WhichOneof("prompt") == "text"
    [one] = requests(input_embeds=[[1, 2.5], [3, 4]])
    assert (one.input_embeds.columns, one.input_embeds.data) == (2, array("f", [1, 2.5, 3, 4]).tobytes())
    assert len(requests(input_embeds=[[[1, 2]], [[3, 4]]])) == 2


@pytest.mark.parametrize(
    ("path", "body", "param", "cause"),
    [
        (GENERATE, {"text": ["a", "b"], "sampling_params": [{}]}, "sampling_params", "there are 2 prompts"),
        (GENERATE, {"text": ["a", "b"], "rid": ["r", "r"]}, "rid", "twice"),
        (GENERATE, {"text": ["a", "b"], "priority": [0, "x"]}, "priority", "Item 1"),
        (GENERATE, {"text": ["a", None]}, "text", "null"),
        (GENERATE, {"text": []}, "text", "1 to 4096"),
        (GENERATE, {"input_embeds": [[1], [1, 2]]}, "input_embeds", "equal length"),
        (GENERATE, {"text": "a", "token_ids_logprob": [1]}, "token_ids_logprob", "needs return_logprob"),
        (GENERATE, {"text": "a", "session_params": {"rid": "r"}}, "session_params.id", "required"),
        (GENERATE, {"text": "a", "custom_logit_processor": '{"callable": "80"}'}, "custom_logit_processor", "pickled"),
        ("/tokenize", {}, "prompt", "exactly one"),
        ("/tokenize", {"prompt": "a", "tools": []}, "tools", "for messages"),
        ("/v1/detokenize", {"tokens": [[1], 2]}, "tokens", "Expected `array`"),
        ("/open_session", {"timeout": -1}, "timeout", ">= 0"),
    ],
)
async def test_a_bad_native_body_is_refused_by_name(gateway, path, body, param, cause):
    error = error_of(await gateway.http.post(path, json=body))
    assert error["param"] == param and cause in error["message"]
