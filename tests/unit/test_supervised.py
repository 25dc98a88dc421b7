"""Tokenizing given conversations, with real models' chat templates."""

import functools
import re
from itertools import groupby

import pytest
import tiny
import transformers
from scripted import parts, play

from baton.actors.rollout.episodes.tools import Toolbox
from baton.config.schema import ModelConfig
from baton.models.text.chat import ChatFormat
from baton.models.text.supervised import BadRow, TooLong, supervised_sequences
from baton.types import NOT_SAMPLED


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


TALK = [user("What is the number?"), assistant("Twelve, é."), user("Hello there"), assistant("The answer is twelve")]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks.", "parameters": PARAMETERS}}]
WITH_CALL = [user("Hi"), assistant("", tool_calls=[CALL]), {"role": "tool", "content": "Rain"}, assistant("Wet.")]
# The tokens with which each model's generation config ends a turn. The first is the tokenizer's EOS.
ENDS = {
    "gemma3": ["<eos>", "<end_of_turn>"],
    "gemma4": ["<eos>", "<turn|>", "<|tool_response>"],
    "glm4moe": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "llama3": ["<|eot_id|>"],
    "llama3_1": ["<|eot_id|>"],
    "mistral": ["</s>"],
    "phi3": ["<|endoftext|>", "<|end|>"],
    "deepseek_r1_distill": ["<｜end▁of▁sentence｜>"],  # noqa: RUF001
}


@pytest.fixture(scope="module")
def chat_for(tmp_path_factory, trl_template):
    @functools.cache
    def make(name, context=None, **template_kwargs):
        template, folder = name and trl_template(name), tmp_path_factory.mktemp("chat")
        ends = ENDS.get(name, ["<|im_end|>"])
        words = tiny.tokenizer(template)
        words.add_tokens(sorted({*ends, *re.findall(r"<\|\w+\|?>|<\w+\|>", template or "")}), special_tokens=True)
        words.eos_token = ends[0]
        words.save_pretrained(folder)
        stop_ids = words.convert_tokens_to_ids(ends)
        transformers.LlamaConfig(vocab_size=len(words), eos_token_id=stop_ids).save_pretrained(folder)
        return ChatFormat(ModelConfig(name=str(folder), max_context=context), template_kwargs)

    return make


def turns(chat, sequences):
    """The text of each run of trained tokens, with the text before it."""
    found = []
    for sequence in sequences:
        start = 0
        for is_trained, run in groupby(sequence.loss_mask):
            stop = start + len(list(run))
            if is_trained:
                found.append((chat.decode(sequence.token_ids[:start]), chat.decode(sequence.token_ids[start:stop])))
            start = stop
    return found


def replies(chat, *arguments, **options):
    return [reply for _, reply in turns(chat, supervised_sequences(chat, *arguments, **options))]


@pytest.mark.parametrize(
    ("name", "messages", "tools"),
    [(name, TALK, None) for name in ("smollm2", "qwen2_5", "llama3", "gemma3")] + [("qwen2_5", WITH_CALL, TOOLS)],
)
def test_the_tokens_and_the_mask_are_those_of_transformers(chat_for, trl_template, name, messages, tools):
    """TRL's training templates have generation marks. Theirs also take in the newline after a turn."""
    chat = chat_for(name)
    marked = trl_template(f"{name}_training")
    expected = chat.tokenizer.apply_chat_template(
        messages, tools, chat_template=marked, return_dict=True, return_assistant_tokens_mask=True
    )
    ids, mask = expected["input_ids"], expected["assistant_masks"]
    mask = [int(flag and before not in chat.stop_ids) for flag, before in zip(mask, [None, *ids])]
    length = len(mask) - mask[::-1].index(1)
    (sequence,) = supervised_sequences(chat, messages, tools)
    assert sequence.token_ids.tolist() == ids[:length]
    assert sequence.loss_mask.tolist() == mask[:length]
    assert set(sequence.logprobs) == {0} and set(sequence.versions) == {NOT_SAMPLED}


@pytest.mark.parametrize(
    ("name", "reply", "count"),
    [
        ("qwen3", "<think>\n\n</think>\n\n{}<|im_end|>", 2),
        ("qwen3_5_think", "\n</think>\n\n{}<|im_end|>", 2),
        ("gemma4", "{}<turn|>", 1),
        ("glm4moe", "\n<think></think>\n{}<|user|>", 1),
        ("gptoss", "<|channel|>final<|message|>{}<|return|>", 2),
        ("mistral", " {}</s>", 1),
        ("phi3", "{}<|end|>", 1),
    ],
)
def test_each_reply_follows_the_prompt_that_would_sample_it(chat_for, name, reply, count):
    chat = chat_for(name)
    sequences = supervised_sequences(chat, TALK)
    prompts = [chat.tokenizer.apply_chat_template(TALK[:i], add_generation_prompt=True, tokenize=False) for i in (1, 3)]
    assert turns(chat, sequences) == [(prompt, reply.format(m["content"])) for prompt, m in zip(prompts, TALK[1::2])]
    assert len(sequences) == count


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\nYes.<|im_end|>"),
        ("qwen3_5_think", "Hm.\n</think>\n\nYes.<|im_end|>"),
        ("smollm2", "<think>\nHm.\n</think>\n\nYes.<|im_end|>"),
        ("deepseek_r1_distill", "Hm.\n</think>\n\nYes." + ENDS["deepseek_r1_distill"][0]),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|return|>",
        ),
    ],
)
def test_reasoning_is_trained_even_where_the_template_would_drop_it(chat_for, name, expected):
    reply = assistant("Yes.", reasoning_content="Hm.")
    assert replies(chat_for(name), [user("Hi"), reply, user("Sure?"), reply]) == [expected] * 2


def test_thinking_in_the_content_is_trained_once(chat_for):
    messages = [user("Hi"), assistant("<think>\nHm.\n</think>\n\nYes.")]
    assert replies(chat_for("qwen3"), messages) == [messages[1]["content"] + "<|im_end|>"]
    (reply,) = replies(chat_for("deepseek_r1_distill"), messages)
    assert re.match(r"Hm\.\n</think>\s+Yes\.<", reply)


def test_with_thinking_off_its_empty_marks_are_context_and_reasoning_is_refused(chat_for):
    chat = chat_for("qwen3", enable_thinking=False)
    ((prompt, reply),) = turns(chat, supervised_sequences(chat, TALK[:2]))
    assert prompt.endswith("<think>\n\n</think>\n\n") and reply == "Twelve, é.<|im_end|>"
    with pytest.raises(BadRow, match="turns thinking off"):
        supervised_sequences(chat, [user("Hi"), assistant("Yes.", reasoning_content="Hm.")])


def test_a_template_without_tools_trains_calls_as_sampling_would_read_them(model_folder):
    def weather(city: str):
        """Looks."""
        return "Rain"

    call = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    config, engine, prompter = parts(model_folder(stops=0), [call, "Wet."], tools=[weather], max_turns=2)
    ((_, sampled),) = play(config, engine, prompter)
    schemas = Toolbox([weather], 1).schemas
    given = supervised_sequences(prompter.chat, sampled.messages, schemas)
    assert turns(prompter.chat, given) == turns(prompter.chat, sampled.sequences)


def test_replies_before_first_trained_are_context(chat_for):
    assert replies(chat_for("smollm2"), TALK, first_trained=2) == ["The answer is twelve<|im_end|>"]


def test_a_model_without_a_template_continues_the_text_and_ends_with_eos(chat_for):
    chat = chat_for(None)
    messages = [user("What is the num"), assistant("ber?"), user("Hello"), assistant(" there<|im_end|>")]
    (sequence,) = supervised_sequences(chat, messages)
    assert turns(chat, [sequence]) == [
        ("What is the num", "ber?<|im_end|>"),
        ("What is the number?<|im_end|>\n\nHello", " there<|im_end|>"),
    ]
    assert sequence.token_ids[: sequence.loss_mask.argmax()].tolist() == chat.encode("What is the num")


def test_a_reply_that_quotes_the_end_of_turn_is_trained_whole(chat_for):
    assert replies(chat_for("smollm2"), [user("Hi"), assistant("a<|im_end|>b")]) == ["a<|im_end|>b<|im_end|>"]


def test_a_conversation_may_fill_the_context_but_not_pass_it(chat_for):
    length = len(supervised_sequences(chat_for("llama3"), TALK)[0].token_ids)
    assert len(supervised_sequences(chat_for("llama3", length), TALK)) == 1
    for messages in (TALK, [user("Hi"), assistant("a" * 10**6)]):
        with pytest.raises(TooLong, match=f"the context holds {length - 1}"):
            supervised_sequences(chat_for("llama3", length - 1), messages)


@pytest.mark.parametrize(
    ("name", "messages", "cause"),
    [
        ("smollm2", [], "nothing to train on"),
        ("smollm2", [assistant("Hi"), user("Hi")], "nothing to train on"),
        ("smollm2", [user("Hi"), "Yes"], "each message must be an object"),
        ("gemma3", [user("Hi"), user("Hi"), assistant("Yes")], "cannot render it.*alternate"),
        ("smolvlm", TALK, "leaves out the content"),
        (None, [user(""), assistant("Yes")], "the prompt is empty"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_cause(chat_for, name, messages, cause):
    with pytest.raises(BadRow, match=cause):
        supervised_sequences(chat_for(name), messages)
