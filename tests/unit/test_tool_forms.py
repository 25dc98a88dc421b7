"""Each family's tool calls and thinking, through its real chat template."""

import asyncio
import json
import random
from dataclasses import dataclass
from typing import Literal, get_args

import openai
import pydantic
import pytest
import tiny
from endpoint_suite import HELLO, serving
from family_templates import chat_format
from scripted import WholeReplies, assert_token_exact, play

from baton.actors.rollout.episodes.prompting import Prompter
from baton.actors.rollout.episodes.tools import Toolbox
from baton.config.schema import ToolParser
from baton.models.text.supervised import supervised_sequences
from baton.models.text.thinking import final_text
from baton.models.text.tool_calls import parse_calls
from baton.models.text.tool_calls.forms import FORMS


def add(a: int, b: int):
    """Adds two numbers."""
    return f"sum={a + b}"


def shout(text: str):
    """Makes text louder."""
    return text.upper() + "!"


class Point(pydantic.BaseModel):
    x: int
    near: "Point | None" = None


def plot(at: Point, label: str, size: int | None, note: str | None, flags: list[bool], level: Literal[1, 2] = 1):
    """Draws a point."""


SCHEMAS = Toolbox([add, shout], 1).schemas
PLOT = Toolbox([plot], 1).schemas
AWKWARD = {
    "at": {"x": -1, "near": {"x": 2, "near": None}},
    "label": "007",
    "size": 3,
    "note": 'é "b" {c: 1}, f(x=true)\nnext',
    "flags": [True, False],
    "level": 2,
}
ADD, SHOUT = '{"a": 1, "b": 2}', '{"text": "hi"}'
# Templates for the forms of which trl has none, written for these tests.
LISTED_CALLS = """{{ '[AVAILABLE_TOOLS]' + tools | tojson if tools }}{% for m in messages %}
{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]{% elif m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}
{{ raise_exception('bad id') if c.id | length != 9 }}{{ dict(c.function, id=c.id) | tojson }}{{ ', ' if not loop.last }}{% endfor %}]</s>
{%- elif m.role == 'tool' %}{{ raise_exception('bad id') if m.tool_call_id | length != 9 }}[TOOL_RESULTS]{{ m.tool_call_id }} {{ m.content }}[/TOOL_RESULTS]
{%- else %}{{ m.content }}</s>{% endif %}{% endfor %}"""
OWN = {
    "mistral_list": LISTED_CALLS,
    "smollm3": "{{ xml_tools | tojson if xml_tools }}" + tiny.TEMPLATE,
    "granite": "{{ tools | tojson + ' Call with <|tool_call|>.' if tools }}"
    + tiny.TEMPLATE.replace("<|im_start|>", "<|start_of_role|>"),
}


def deepseek(text):
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("_", "▁")


@dataclass
class Family:
    """Replies as the family's models write them."""

    form: str
    calls: str  # add(1, 2) and shout("hi"), with the token that ends the turn
    end: str = "<|im_end|>"  # of an answer
    thinking: str = ""  # "Hm.", as it comes before the calls
    sequences: int = 1  # in an episode of two such turns and an answer


HERMES = "\n".join(
    f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
    for name, arguments in [("add", ADD), ("shout", SHOUT)]
)
LIST = f'[{{"name": "add", "arguments": {ADD}}}, {{"name": "shout", "arguments": {SHOUT}}}]'
XML = (
    "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=shout>\n<parameter=text>\nhi\n</parameter>\n</function>\n</tool_call><|im_end|>"
)
GLM = (
    "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n<arg_key>b</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n"
    "<tool_call>shout\n<arg_key>text</arg_key>\n<arg_value>hi</arg_value>\n</tool_call><|observation|>"
)
GEMMA = '<|tool_call>call:add{a:1,b:2}<tool_call|><|tool_call>call:shout{text:<|"|>hi<|"|>}<tool_call|><|tool_response>'
DEEPSEEK_END = deepseek("<|end_of_sentence|>")
DEEPSEEK = deepseek(
    f"<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>add\n```json\n{ADD}\n```<|tool_call_end|>\n"
    f"<|tool_call_begin|>function<|tool_sep|>shout\n```json\n{SHOUT}\n```<|tool_call_end|><|tool_calls_end|>"
)
DEEPSEEK_31 = deepseek(
    f"<|tool_calls_begin|><|tool_call_begin|>add<|tool_sep|>{ADD}<|tool_call_end|>"
    f"<|tool_call_begin|>shout<|tool_sep|>{SHOUT}<|tool_call_end|><|tool_calls_end|>"
)
LFM = "<|tool_call_start|>[add(a=1, b=2), shout(text='hi')]<|tool_call_end|><|im_end|>"
OLMO = '<function_calls>add(a=1, b=2)\nshout(text="hi")</function_calls><|im_end|>'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
HARMONY_ADD = f"<|channel|>commentary to=functions.add <|constrain|>json<|message|>{ADD}"
HARMONY_SHOUT = f" to=functions.shout<|channel|>commentary json<|message|>{SHOUT}<|call|>"
FINAL = "<|channel|>final<|message|>Done.<|return|>"
FAMILIES = {
    "qwen3": Family("hermes", HERMES + "<|im_end|>", thinking="<think>\nHm.\n</think>\n\n"),
    "qwen3_5_think": Family("xml", XML, thinking="Hm.\n</think>\n\n"),
    "qwen3_coder": Family("xml", XML),
    "nemotron_3_nano": Family("xml", XML, thinking="Hm.\n</think>\n"),
    "glm4moe": Family("glm", GLM, "<|user|>", "\n<think>Hm.</think>\n"),
    "glm5": Family("glm", GLM.replace("\n", ""), "<|user|>", "Hm.</think>"),
    "gemma4": Family("gemma4", GEMMA, "<turn|>", "<|channel>thought\nHm.\n<channel|>"),
    "gemma3": Family("hermes", HERMES + "<end_of_turn>", "<end_of_turn>"),
    "deepseekv3_v3": Family("deepseek_v3", DEEPSEEK + DEEPSEEK_END, DEEPSEEK_END),
    "deepseekv3_v4": Family("deepseek_v3", DEEPSEEK + DEEPSEEK_END, DEEPSEEK_END),
    "deepseekv3_v5": Family("deepseek_v31", DEEPSEEK_31 + DEEPSEEK_END, DEEPSEEK_END),
    "mistral": Family("hermes", HERMES + "</s>", "</s>"),
    "mistral_list": Family("mistral_list", f"[TOOL_CALLS]{LIST}</s>", "</s>"),
    "mistral_medium_3_5": Family(
        "mistral", f"[TOOL_CALLS]add[ARGS]{ADD}[TOOL_CALLS]shout[ARGS]{SHOUT}</s>", "</s>", "[THINK]Hm.[/THINK]"
    ),
    "lfm2": Family("lfm2", LFM),
    "lfm2_2_5": Family("lfm2", LFM, thinking="<think>Hm.</think>"),
    "olmo3_instruct": Family("olmo3", OLMO),
    "olmo3_think": Family("olmo3", OLMO, thinking="Hm.</think>"),
    "phi3": Family("hermes", HERMES + "<|end|>", "<|end|>"),
    "phi4_mini": Family("phi4", f"<|tool_call|>{LIST}<|/tool_call|><|end|>", "<|end|>"),
    "smollm3": Family("hermes", HERMES + "<|im_end|>"),
    "granite": Family("granite", f"<|tool_call|>{LIST}<|im_end|>"),
    # These two templates have room for one call in a message, so several are shown to the model in another order.
    "llama3_1": Family(
        "llama3",
        f'{{"name": "add", "parameters": {ADD}}}; {{"name": "shout", "parameters": {SHOUT}}}<|eot_id|>',
        "<|eot_id|>",
        sequences=3,
    ),
    "gptoss": Family("harmony", f"{HARMONY_ADD}<|end|><|start|>assistant{HARMONY_SHOUT}", "", ANALYSIS, sequences=3),
}


def chat_of(name, parser="builtin"):
    return chat_format(name, parser, OWN.get(name))


def answer_of(name):
    family = FAMILIES[name]
    return family.thinking + (FINAL if name == "gptoss" else "Done." + family.end)


def played(chat, replies, **rollout):
    config = tiny.config("unused", rollout={"max_new_tokens": 600, "max_turns": len(replies)} | rollout)
    engine = WholeReplies(chat, replies)
    ((episode, transcript),) = play(config, engine, Prompter(chat))
    assert episode.error is None
    assert_token_exact(transcript, engine)
    return episode, transcript, [chat.decode(prompt) for prompt, _ in engine.turns]


def agent(base_url, model, messages):
    with openai.OpenAI(base_url=base_url, api_key="x") as client:
        while True:
            reply = client.chat.completions.create(model=model, messages=messages, tools=SCHEMAS).choices[0].message
            if not reply.tool_calls:
                return
            messages.append(reply)
            for call in reply.tool_calls:
                result = {"add": add, "shout": shout}[call.function.name](**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def calling(*calls, **more):
    entries = [{"type": "function", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return {"role": "assistant", "content": "", "tool_calls": entries} | more


def trained_replies(chat, messages, schemas):
    """Each as (the prompt's ids, the reply's ids)."""
    found = []
    for sequence in supervised_sequences(chat, messages, schemas):
        ids, mask = sequence.token_ids.tolist(), [*sequence.loss_mask.tolist(), 0]
        starts = [i for i in range(len(ids)) if mask[i] and not mask[i - 1]]
        found += [(ids[:start], ids[start : mask.index(0, start)]) for start in starts]
    return found


@pytest.mark.parametrize(
    ("name", "driver"),
    [(name, {"tools": [add, shout]}) for name in FAMILIES]
    + [("qwen3_5_think", {"agent": agent})]
    + [(name, {"agent": agent, "run_in": "threads"}) for name in ("gemma4", "mistral_medium_3_5", "gptoss")],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_an_episode_with_several_calls_a_turn_keeps_its_tokens_and_its_thinking(name, driver):
    family, chat = FAMILIES[name], chat_of(name)
    turn = family.thinking + family.calls
    episode, transcript, prompts = played(chat, [turn, turn, answer_of(name)], **driver)
    assert chat.tools.name == family.form
    assert (episode.ending, episode.tool_calls, episode.tool_errors) == ("stop", 4, 0)
    assert (final_text(transcript.text), len(transcript.sequences)) == ("Done.", family.sequences)
    assert [(prompt.count("sum=3"), prompt.count("HI!"), prompt.count("Adds two")) for prompt in prompts] == [
        (turns, turns, 1) for turns in range(3)
    ]
    assert prompts[-1].count("Hm.") == 2 * bool(family.thinking)
    lists_no_tools = name.startswith("deepseek") or name in ("gemma3", "phi3", "mistral")
    assert ("You can call these" in prompts[0]) == lists_no_tools
    replies = [message for message in transcript.messages if message["role"] == "assistant"]
    assert [reply.get("reasoning_content") for reply in replies] == ["Hm." if family.thinking else None] * 3
    # The template, given the record, shows the model no more and no less thinking than the sampled tokens did.
    assert chat.tools.render(transcript.messages[:-1], SCHEMAS).count("Hm.") == prompts[-1].count("Hm.")
    again = trained_replies(chat, transcript.messages, SCHEMAS)
    assert sum(chat.decode(reply).count("Hm.") for _, reply in again) == 3 * bool(family.thinking)


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_that_are_trained_are_read_back_as_they_were_given(name):
    chat = chat_of(name)
    calls = [("plot", AWKWARD), ("plot", AWKWARD | {"size": None, "note": "12"})]
    reasoning = {"reasoning_content": "Hm."} if FAMILIES[name].thinking else {}
    results = [{"role": "tool", "content": "Drawn."}] * 2
    as_text = [(tool, json.dumps(arguments)) for tool, arguments in calls]  # or the nulls would be taken for padding
    read = []
    for prompt, reply in trained_replies(chat, [*HELLO, calling(*as_text, **reasoning), *results], PLOT):
        assert reply[-1] in chat.stop_ids
        parsed = chat.tools.parse(chat.decode(reply[:-1]), PLOT, chat.decode(prompt), chat.thinking.opened_by(prompt))
        read += parsed.calls or [parsed.problem]
    assert read == calls


@pytest.mark.parametrize("name", FAMILIES)
def test_a_broken_call_goes_back_to_the_model_and_one_that_is_cut_off_is_not_run(name):
    family, chat = FAMILIES[name], chat_of(name)
    unfinished = family.thinking + family.calls[: family.calls.index("hi")]
    end = family.end or "<|call|>"
    replies = [unfinished + end, unfinished + end, family.thinking + family.calls, answer_of(name)]
    episode, _, prompts = played(chat, replies, tools=[add, shout])
    assert (episode.ending, episode.tool_calls, episode.tool_errors) == ("stop", 4, 2)
    assert [prompt.count("Error: The tool call is malformed") for prompt in prompts] == [0, 1, 2, 2]
    assert "sum=3" in prompts[3]
    episode, _, _ = played(chat, replies[2:], tools=[add, shout], max_new_tokens=len(chat.encode(unfinished)))
    assert (episode.ending, episode.turns, episode.tool_calls) == ("length", 1, 0)


@pytest.mark.parametrize("form", FORMS)
def test_no_start_of_a_call_is_read_as_another_call_and_no_damage_raises(form):
    text = FORMS[form].write([("plot", AWKWARD)])
    assert parse_calls(text, form, PLOT).calls == [("plot", AWKWARD)]
    assert parse_calls(f"<think>{text}</think>No.<think>{text}", form, PLOT).calls == []
    for length in range(len(text)):
        assert parse_calls(text[:length], form, PLOT).calls in ([], [("plot", AWKWARD)])
    rng = random.Random(0)
    pieces = [*"{}[]()\"',:=\\ \n\x00", "NaN", "1e999", r"\ud800", "[" * 3000, "-" * 3000, "9" * 5000, "**", text, ""]
    problems = 0
    for _ in range(150):
        at = rng.randrange(len(text))
        damaged = text[:at] + rng.choice(pieces) + text[at + rng.randrange(5) :]
        parsed = parse_calls(damaged, form, PLOT)
        json.dumps(parsed.calls, allow_nan=False, ensure_ascii=False).encode()
        assert parsed.calls or parsed.content == damaged
        assert len(parsed.problem or "") < 300
        problems += bool(parsed.problem)
    assert problems > 10


@pytest.mark.parametrize("form", FORMS)
def test_an_argument_may_quote_the_tags_of_its_own_call(form):
    inner = FORMS[form].write([("from-the-web", {})])
    calls = [("shout", {"text": inner.replace("</function>", "")}), ("get-time", {"from": "a", "time-zone": "b"})]
    assert parse_calls(FORMS[form].write(calls), form, SCHEMAS).calls == calls


@pytest.mark.parametrize("form", ["xml", "glm"])
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "7", "7"),
        ({}, "7", "7"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": ["integer", "null"]}, "None", None),
        ({"enum": [1, 2]}, "2", 2),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "7", 7),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "007", "007"),
        ({"$ref": "#/$defs/Point"}, '{"x": 1}', {"x": 1}),
        ({"allOf": [{"$ref": "#/$defs/Code"}]}, "12", "12"),
        ({"oneOf": [{"$ref": "#/$defs/Loop"}, {"$ref": "#/$defs/Gone"}, 5]}, "12", 12),
    ],
)
def test_a_value_without_quotes_has_the_type_that_the_schema_gives(form, schema, text, value):
    loop = {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "integer"}]}
    definitions = {"Point": {"type": "object"}, "Code": {"type": "string", "enum": ["12"]}, "Loop": loop}
    schemas = [{"function": {"name": "f", "parameters": {"properties": {"p": schema}, "$defs": definitions}}}]
    assert parse_calls(FORMS[form].write([("f", {"p": text})]), form, schemas).calls == [("f", {"p": value})]


def test_a_pythonic_call_is_never_evaluated():
    for call in ("add(a=__import__('os').getpid())", "add(1, 2)", "add(**{'a': 1})", "add(a={1, 2})", "add"):
        assert parse_calls(f"<function_calls>{call}</function_calls>", "olmo3", SCHEMAS).problem


@pytest.mark.parametrize(
    ("name", "shown"),
    [("gptoss", ["size: number", "note: string | null", "at: {\nx: "]), ("gemma4", ['x:{type:<|"|>INTEGER'])],
)
def test_a_template_that_rewrites_schemas_is_given_the_types_behind_unions_and_references(name, shown):
    text = chat_of(name).tools.render(HELLO, [*PLOT, {"type": "function", "function": {"name": "undescribed"}}])
    assert [part for part in [*shown, "undescribed"] if part not in text] == []


def test_the_config_can_name_every_form_and_a_model_is_asked_for_one_that_is_not_its_own():
    assert set(get_args(ToolParser)) == {"builtin", "tokenizer", *FORMS}
    chat = chat_of("glm4moe", "hermes")
    episode, _, prompts = played(chat, [HERMES + "<|user|>", "Done.<|user|>"], tools=[add, shout])
    assert (episode.tool_calls, episode.tool_errors) == (2, 0)
    assert 'reply with <tool_call>{"name"' in prompts[0] and "<arg_key>" not in prompts[1]
    assert "The chat template has the form glm" in chat.tools.description


@pytest.mark.parametrize(
    ("rows", "rollout", "times"),
    [
        (None, {}, 0),
        (None, {"tools": [add], "max_turns": 2}, 1),
        ([{"prompt": "Hi", "answer": "1", "tools": SCHEMAS}] * 8, {}, 1),
    ],
)
def test_a_run_with_tools_says_its_form_once(check, rows, rollout, times):
    _, checked, problems = check(rows, rollout=rollout)
    assert problems == ""
    assert sum(note.startswith("Tool calls: in the form hermes") for note in checked.notes) == times


def test_a_result_carries_the_id_that_mistral_gave_its_call_and_a_clients_ids_are_made_to_fit():
    chat = chat_of("mistral_list")
    call = f'[TOOL_CALLS] [{{"name": "add", "arguments": {ADD}, "id": "a1B2c3D4e"}}]</s>'
    assert "[TOOL_RESULTS]a1B2c3D4e sum=3" in played(chat, [call, "Done.</s>"], tools=[add])[2][1]
    assert parse_calls(f"[TOOL_CALLS]add[CALL_ID]a1B2c3D4e[ARGS]{ADD}", "mistral", []).ids == {0: "a1B2c3D4e"}
    reply = calling(("add", {}), ("shout", {}))
    reply["tool_calls"] = [call | {"id": f"call_{i}"} for i, call in enumerate(reply["tool_calls"])]
    results = [{"role": "tool", "tool_call_id": f"call_{i}", "content": f"result {i}"} for i in (1, 0)]
    text = chat.tools.render([*HELLO, reply, *results], SCHEMAS)
    assert '"shout", "arguments": {}, "id": "call00001"' in text and "call00001 result 1" in text


def test_a_reply_with_no_text_does_not_make_mistrals_template_raise():
    episode, _, _ = played(chat_of("mistral_medium_3_5"), ["[TOOL_CALLS]</s>", "Done.</s>"], tools=[add])
    assert (episode.ending, episode.tool_errors) == ("stop", 1)


def test_text_before_a_call_does_not_end_gemma_4s_turn():
    _, transcript, prompts = played(chat_of("gemma4"), ["Let me." + GEMMA, "Done.<turn|>"], tools=[add, shout])
    assert prompts[1].count("Let me.") == 1 and prompts[1].endswith("<tool_response|>")
    assert (transcript.messages[1]["content"], len(transcript.sequences)) == ("Let me.", 1)


def test_deepseek_v31_is_trained_on_its_thinking_once_and_is_not_shown_it_again():
    chat = chat_format("deepseekv3_v5", thinking=True)
    first = "Hm.</think>" + DEEPSEEK_31 + DEEPSEEK_END
    _, transcript, prompts = played(chat, [first, "Done." + DEEPSEEK_END], tools=[add, shout])
    assert f"</think>{DEEPSEEK_31}" in prompts[1] and "Hm." not in prompts[1]
    assert chat.decode(trained_replies(chat, transcript.messages, SCHEMAS)[0][1]) == first


def test_harmony_extends_one_sequence_through_calls_and_stops_at_each():
    chat = chat_of("gptoss")
    remark = "<|channel|>commentary<|message|>Let me.<|end|><|start|>assistant"
    in_analysis = HARMONY_ADD.replace("commentary", "analysis") + "<|call|>"
    replies = [ANALYSIS + remark + HARMONY_ADD + "<|call|>", HARMONY_SHOUT, in_analysis, ANALYSIS + remark + FINAL]
    episode, transcript, prompts = played(chat, replies, tools=[add, shout])
    assert {chat.decode([token]) for token in chat.stop_ids} == {"<|call|>", "<|return|>"}
    assert (episode.tool_calls, episode.tool_errors, len(transcript.sequences)) == (3, 0, 1)
    result = '<|start|>functions.add to=assistant<|channel|>commentary<|message|>"sum=3"<|end|><|start|>assistant'
    assert prompts[1] == prompts[0] + replies[0] + result
    assert (transcript.messages[1]["content"], transcript.messages[1]["reasoning_content"]) == ("Let me.", "Hm.")
    assert transcript.text == "<think>Hm.</think><think>Let me.</think>Done."


def test_harmony_shows_an_earlier_answer_as_its_template_does():
    """Without the thinking, and with <|end|> for <|return|>. No later turn may be mistaken for that answer's end."""
    chat = chat_of("gptoss")

    def asks_twice(base_url, model, messages):
        with openai.OpenAI(base_url=base_url, api_key="x") as client:
            reply = client.chat.completions.create(model=model, messages=messages).choices[0].message
            call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": ADD}}
            messages += [reply, {"role": "user", "content": "Sure?"}, {"role": "assistant", "tool_calls": [call]}]
            client.chat.completions.create(model=model, messages=[*messages, {"role": "tool", "content": "3"}])

    for thinking in ("", ANALYSIS):
        _, transcript, prompts = played(chat, [thinking + FINAL, FINAL], agent=asks_twice)
        assert prompts[1].startswith(
            f"{prompts[0]}<|channel|>final<|message|>Done.<|end|><|start|>user<|message|>Sure?"
        )
        assert len(transcript.sequences) == 2


@pytest.mark.parametrize(
    ("name", "reply", "content", "reasoning"),
    [
        ("qwen3", "<think>\nHm, so.\n</think>\n\nDone.<|im_end|>", "<think>\nHm, so.\n</think>\n\nDone.", "Hm, so."),
        ("qwen3", "Done, it is.<|im_end|>", "Done, it is.", None),
        ("qwen3_5_think", "Hm, so.\n</think>\n\n" + XML, "Hm, so.\n</think>", "Hm, so."),
        ("gptoss", ANALYSIS + FINAL, "Done.", "Hm."),
        ("gptoss", ANALYSIS + HARMONY_SHOUT, None, "Hm."),
        ("gptoss", "<|channel|>analysis<|message|>Hm, so", "", "Hm, so"),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>Let me." + GEMMA, "Let me.", "Hm."),
        ("mistral_medium_3_5", f"[THINK]Hm.[/THINK]Let me.[TOOL_CALLS]add[ARGS]{ADD}</s>", "Let me.", "Hm."),
    ],
)
def test_the_endpoint_sends_reasoning_content_whole_and_as_it_is_sampled(name, reply, content, reasoning):
    chat = chat_of(name)

    async def ask():
        async with serving(tiny.config("unused"), WholeReplies(chat, [reply]), Prompter(chat)) as client:
            request = {"model": "m", "messages": HELLO, "tools": SCHEMAS}
            whole = await client.chat.completions.create(**request)
            chunks = [chunk async for chunk in await client.chat.completions.create(**request, stream=True)]
            return whole.choices[0].message.model_dump(), [chunk.choices[0].delta.model_dump() for chunk in chunks]

    message, deltas = asyncio.run(ask())
    assert (message["content"], message.get("reasoning_content")) == (content, reasoning)
    for key in ("content", "reasoning_content"):
        assert "".join(delta.get(key) or "" for delta in deltas[:-1]) == (message.get(key) or "")
        assert not deltas[-1].get(key)
    assert bool(deltas[-1]["tool_calls"]) == bool(message["tool_calls"])
