"""Reading replies with the tokenizer's own tools: its response template, and its stream decoder."""

import random
import re
from types import SimpleNamespace

import pytest
import tiny
import transformers
from harness import ROOT
from scripted import WholeReplies, assert_token_exact, play
from tokenizers import Tokenizer, decoders, models

from baton.actors.rollout.episodes.prompting import Prompter
from baton.config.schema import ModelConfig
from baton.models.text.chat import ChatFormat
from baton.models.text.text_stream import TextStream

CALCULATOR = f"{ROOT}/examples/calculator/tools.py:calculate"
ENDS = {
    "gemma4": ["<turn|>", "<|tool_response>"],
    "glm4moe": ["<|user|>", "<|observation|>"],
    "qwen3": ["<|im_end|>"],
    "qwen3_5_think": ["<|im_end|>"],
}
GLM_ARGUMENTS = "".join(
    f"<arg_key>{name}</arg_key>\n<arg_value>{value}</arg_value>\n"
    for name, value in {"a": 6, "operation": "*", "b": 7}.items()
)


@pytest.fixture
def played(tmp_path, trl_template):
    from trl.chat_template_utils import add_response_schema

    def run(name, replies):
        words = add_response_schema(tiny.tokenizer(trl_template(name)))
        words.add_tokens(sorted(set(re.findall(r"<\|\w+\|?>|<\w+\|>", words.chat_template))), special_tokens=True)
        words.save_pretrained(tmp_path)
        stop_ids = words.convert_tokens_to_ids(ENDS[name])
        transformers.LlamaConfig(vocab_size=len(words), eos_token_id=stop_ids).save_pretrained(tmp_path)
        config = tiny.config(str(tmp_path), rollout={"tools": [CALCULATOR], "max_turns": 3})
        config.model.tool_parser = "tokenizer"
        chat = ChatFormat(config.model)
        engine = WholeReplies(chat, replies)
        ((episode, transcript),) = play(config, engine, Prompter(chat))
        assert_token_exact(transcript, engine)
        return episode, transcript, chat

    return run


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("gemma4", '<|tool_call>call:calculate{a:6,b:7,operation:<|"|>*<|"|>}<tool_call|><|tool_response>'),
        ("glm4moe", f"\n<think>Hm.</think>\n<tool_call>calculate\n{GLM_ARGUMENTS}</tool_call><|observation|>"),
    ],
)
def test_a_form_that_only_the_tokenizer_knows_is_run_and_keeps_its_tokens(played, name, call):
    episode, transcript, chat = played(name, [call, f"It is 42.{ENDS[name][0]}"])
    assert (episode.ending, episode.tool_calls, episode.tool_errors, transcript.text) == ("stop", 1, 0, "It is 42.")
    assert [message["content"] for message in transcript.messages if message["role"] == "tool"] == ["42"]
    (sequence,) = transcript.sequences
    assert "You can call these functions" not in chat.decode(sequence.token_ids)


@pytest.mark.parametrize("call", ['{"name": ', "[1]", '{"name": "calculate", "arguments": 3}'])
def test_a_call_that_the_tokenizer_cannot_read_goes_back_to_the_model(played, call):
    episode, transcript, _ = played("qwen3", [f"<tool_call>{call}</tool_call><|im_end|>", "Sorry.<|im_end|>"])
    assert (episode.ending, episode.tool_errors) == ("stop", 1)
    assert transcript.messages[2]["content"].startswith("Error: The tool call is malformed")


@pytest.mark.parametrize("thinking", ["Hm.", ""])
def test_the_tokenizers_parser_gives_reasoning_content_and_follows_references(played, thinking):
    call = "<tool_call><function=f><parameter=p>\nTrue\n</parameter></function></tool_call>"
    replies = [f"{thinking}\n</think>\n\nLet me.{call}<|im_end|>", "</think>Sorry.<|im_end|>"]
    _, transcript, chat = played("qwen3_5_think", replies)
    reply = transcript.messages[1]
    assert (reply["content"], reply.get("reasoning_content", "")) == ("Let me.", thinking)
    parameters = {"properties": {"p": {"$ref": "#/$defs/P"}}, "$defs": {"P": {"type": "boolean"}}}
    ((_, arguments),) = chat.tools.parse(call, [{"function": {"name": "f", "parameters": parameters}}], "", "").calls
    assert arguments["p"] is True


def test_a_tokenizer_without_a_response_template_is_refused(check):
    assert (
        "model.tool_parser: this model's tokenizer has no response_template"
        in check(model={"tool_parser": "tokenizer"})[2]
    )


@pytest.mark.parametrize("has_backend", [True, False])
def test_a_stream_holds_the_decoded_text_up_to_the_last_whole_character(model_folder, has_backend):
    chat = ChatFormat(ModelConfig(name=model_folder()))
    stream = TextStream(chat if has_backend else SimpleNamespace(tokenizer=None, decode=chat.decode))
    ids = chat.encode("a😀<|im_start|> é") + random.Random(0).choices(range(len(chat.tokenizer)), k=300)
    expected = ""
    for count, token in enumerate(ids, 1):
        stream.add(token)
        text = chat.tokenizer.decode(ids[:count], skip_special_tokens=True)
        expected = expected if text.endswith("\ufffd") else text
        assert stream.text == expected


def test_a_stream_goes_on_after_an_invalid_byte_spoils_an_earlier_character():
    backend = Tokenizer(models.WordLevel({"<0xC3>": 0, "<0xA9>": 1, "<0xFF>": 2, "stop": 3}, "stop"))
    backend.decoder = decoders.ByteFallback()
    chat = SimpleNamespace(
        tokenizer=SimpleNamespace(backend_tokenizer=backend), decode=lambda ids, special: backend.decode(ids)
    )
    stream = TextStream(chat)
    for token in (0, 1, 2, 3, 3):
        stream.add(token)
    assert stream.text == backend.decode([0, 1, 2, 3, 3])
