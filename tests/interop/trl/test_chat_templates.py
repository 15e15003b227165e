"""What `rollout_func` appends after a message, against a rendering of the whole conversation by each template."""

import pytest
from trl import chat_template_utils

from gym_host import ConfigurationError
from gym_host_trl.chat_tokens import ChatTokens
from interop.trl.paint_shop import build_tool_definition
from interop.trl.tiny_model import create_tokenizer

LOOK = {"type": "text", "text": "Look."}
OPENING = [{"role": "user", "content": "Look."}]
TOOLS = [{"type": "function", "function": build_tool_definition("door")}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "see_door", "arguments": {"side": "left"}}}
OUTPUT = {"role": "tool", "name": "see_door", "tool_call_id": "call00001", "content": "It is red."}
USER = {"role": "user", "content": "Which colour?"}

# For each family: the token that ends an answer in the history, and those at which the model stops after an answer
# and after a call.
FAMILIES = {
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_thinking_2507", "qwen3_5_think", "qwen3_coder"], ["<|im_end|>"] * 3),
    "nemotron_3_nano": ["<|im_end|>"] * 3,
    "llama3_1": ["<|eot_id|>"] * 3,
    "glm4moe": ["<|user|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|end|>", "<|return|>", "<|call|>"],
    "gemma4": ["<turn|>", "<turn|>", "<|tool_response>"],
}


def create_chat_tokens(family):
    tokenizer = create_tokenizer([])
    tokenizer.chat_template = getattr(chat_template_utils, f"{family}_chat_template")
    tokenizer.add_special_tokens({"bos_token": "<s>", "additional_special_tokens": FAMILIES[family]})
    return tokenizer, ChatTokens(tokenizer, tokenizer.convert_tokens_to_ids(FAMILIES[family][1:]), {}, print)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("new", [USER, OUTPUT], ids=["user", "tool"])
def test_appended_ids_match_template_rendering(family, new):
    tokenizer, chat = create_chat_tokens(family)
    closing, after_answer, after_call = FAMILIES[family]
    message = {"content": "The left."} if new is USER else {"content": "", "tool_calls": [CALL]}
    messages = [*OPENING, {"role": "assistant", **message}, new]
    rendered = tokenizer.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True, tokenize=False)
    expected = rendered.partition("left")[2].partition(closing if new is USER else after_call)[2]
    last_token_id = tokenizer.convert_tokens_to_ids(after_answer if new is USER else after_call)
    assert (
        new["content"] in expected
        and tokenizer.decode(chat.encode_continuation(OPENING, TOOLS, last_token_id, [new])) == expected
    )
    assert getattr(tokenizer, "response_template", None) is None


def test_message_ended_by_stop_string_gets_closing_token():
    tokenizer, chat = create_chat_tokens("qwen3")
    assert tokenizer.decode(chat.encode_continuation(OPENING, [], tokenizer.encode(".")[0], [USER])).startswith(
        "<|im_end|>\n<|im_"
    )


def test_developer_messages_and_part_lists_reach_model():
    tokenizer, chat = create_chat_tokens("qwen3")
    opening = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": [LOOK]}]
    text = tokenizer.decode(chat.encode_prompt(opening, []))
    assert "system\nBe brief." in text and "user\nLook.<|im_end|>" in text


def test_image_is_rejected_in_task_input_and_replaced_in_tool_output():
    tokenizer, chat = create_chat_tokens("qwen3")
    image_message = {"role": "user", "content": [LOOK, {"type": "image_url", "image_url": {"url": "data:,"}}]}
    with pytest.raises(ConfigurationError, match="has an image or a file"):
        chat.encode_prompt([image_message], [])
    with pytest.raises(ConfigurationError, match="has an image or a file"):
        chat.encode_continuation(OPENING, [], tokenizer.eos_token_id, [image_message])
    output = {"role": "tool", "name": "look", "tool_call_id": "1", "content": "Attached."}
    ids = chat.encode_continuation(OPENING, TOOLS, tokenizer.eos_token_id, [output, image_message])
    assert "user\nLook.\n[not shown]" in tokenizer.decode(ids)
