"""From a stored conversation to the tokens that the model gets, with real models' chat templates."""

import asyncio
import json

import datasets
import pandas
import pytest
import tiny
from scripted import ScriptedEngine, runner_for

from baton.actors.rollout.episodes.prompting import Prompter
from baton.controller.data.draws import PromptSource

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "name": "weather",
    "description": "Looks it up.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}
OTHER = {
    "name": "add",
    "description": "Adds.",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}},
}
TOOLS = [{"type": "function", "function": SCHEMA}]
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
AS_TEXT = CALL | {"arguments": json.dumps(CALL["arguments"])}
WITH_CALL = [
    *HI,
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": "Rain"},
]


@pytest.fixture
def shown(check, model_folder, trl_template):
    """The first row's request, the text that the engine got for it, and the notes."""

    def run(rows=None, template="qwen2_5", **changes):
        config, checked, problems = check(
            rows, model={"name": model_folder(template=trl_template(template), stops=0)}, **changes
        )
        assert problems == ""
        request, engine = PromptSource(config, checked.train_sets).block(1)[0], ScriptedEngine(checked.chat, ["Yes."])
        asyncio.run(runner_for(config, engine, Prompter(checked.chat)).run(request, 0))
        text = checked.chat.decode(engine.turns[0][0])
        assert getattr(checked.train_sets[0], "first_prompt", text) == text  # what `baton check` prints
        return request, text, "\n".join(checked.notes)

    return run


@pytest.fixture
def expected(trl_template):
    words = tiny.tokenizer(trl_template("qwen2_5"))
    return lambda messages, tools=None: words.apply_chat_template(
        messages, tools, add_generation_prompt=True, tokenize=False
    )


def test_a_conversations_last_reply_goes_to_the_rewards_and_not_to_the_model(shown, expected):
    earlier = [*HI, {"role": "assistant", "content": "Hello"}, {"role": "user", "content": "6 * 7?"}]
    request, text, notes = shown([{"prompt": [*earlier, {"role": "assistant", "content": "42"}]}])
    assert text == expected(earlier)
    assert request.data["reference"] == request.data["answer"] == "42"
    assert "last message is left out of the prompt" in notes


def test_a_rows_own_answer_is_kept_beside_the_reference(shown):
    request, *_ = shown(
        [{"prompt": [*HI, {"role": "assistant", "content": "It is 42."}], "answer": 42}], rewards=["gsm8k"]
    )
    assert (request.data["answer"], request.data["reference"]) == (42, "It is 42.")


@pytest.mark.parametrize("cell", [TOOLS, [SCHEMA], json.dumps(TOOLS), repr(TOOLS), [json.dumps(SCHEMA)]], ids=range(5))
def test_a_rows_tools_reach_the_template(shown, expected, cell):
    assert shown([{"prompt": HI, "tools": cell}])[1] == expected(HI, TOOLS)


def test_parquet_does_not_give_one_rows_tools_and_calls_the_keys_of_another(shown, expected, tmp_path):
    pytest.importorskip("pyarrow", "24", reason="older ones sort the keys as they write this test's file")
    other = [
        *HI,
        {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]},
        *HI,
    ]
    rows = [
        {"prompt": WITH_CALL, "tools": TOOLS},
        {"prompt": other, "tools": [{"type": "function", "function": OTHER}]},
    ]
    pandas.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    assert shown(data={"train": str(tmp_path / "a.parquet")})[1] == expected(WITH_CALL, TOOLS)


@pytest.mark.parametrize(
    "stored",
    [
        json.dumps(WITH_CALL),
        [*HI, {"role": "assistant", "content": None, "tool_calls": [{"function": AS_TEXT}]}, WITH_CALL[2]],
        [*HI, {"role": "assistant", "function_call": AS_TEXT}, {"role": "function", "content": "Rain"}],
        [
            {"from": "human", "value": "Hi"},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": "Rain"},
        ],
        [{"role": "User", "content": [{"type": "input_text", "text": "Hi"}]}, *WITH_CALL[1:]],
    ],
    ids=["JSON text", "OpenAI", "older OpenAI", "ShareGPT", "parts"],
)
def test_each_way_to_store_a_conversation_gives_the_same_prompt(shown, expected, stored):
    assert shown([{"prompt": stored}])[1] == expected(WITH_CALL)


def test_messages_that_pandas_wrote_to_csv_are_messages(shown, expected, tmp_path):
    messages = [{"role": "user", "content": "It's \"quoted\",\nisn't it?"}]
    pandas.DataFrame({"prompt": [messages]}).to_csv(tmp_path / "a.csv", index=False)
    assert shown(data={"train": str(tmp_path / "a.csv")})[1] == expected(messages)


def test_messages_that_datasets_wrote_to_csv_are_read_or_refused_but_never_trained_on_as_text(check, tmp_path):
    messages = [{"role": "system", "content": "Be brief."}, *HI]
    datasets.Dataset.from_list([{"prompt": messages}]).to_csv(tmp_path / "a.csv")  # numpy's spelling, with no commas
    config, checked, problems = check(data={"train": str(tmp_path / "a.csv")})
    assert (
        "Save the data as JSONL" in problems or PromptSource(config, checked.train_sets).block(1)[0].prompt == messages
    )


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "user", "text": "hi"}, "a 'user' message has no content. It has: text."),
        ({"role": "user", "content": [{"type": "image", "image": "a.png"}]}, "One is 'image'"),
        ("hi", "each message must be an object"),
    ],
)
def test_a_message_that_would_be_lost_is_refused_by_row(check, message, cause):
    *_, problems = check([{"prompt": HI}, {"prompt": [{"role": "system", "content": "Be brief."}, message]}])
    assert "row 1 (counting from 0)" in problems
    assert cause in problems


@pytest.mark.parametrize(
    ("template", "row", "remark"),
    [
        (
            "qwen3",
            {"prompt": [*HI, {"role": "assistant", "content": "<think>Hm.</think>Yes"}, *HI]},
            "leaves out some or all of the content",
        ),
        ("qwen2_5", {"prompt": [{"role": "context", "content": "Facts."}, *HI]}, "of a message from 'context'"),
        ("qwen2_5", {"prompt": HI, "system": "Be brief."}, "the column 'system' has no part in the prompt"),
        ("qwen2_5", {"prompt": HI, "tools": ["search"]}, "does not hold schemas"),
        ("qwen2_5", {"prompt": "<|im_start|>user\nHi<|im_end|>\n"}, "goes through twice"),
    ],
)
def test_what_the_model_will_not_see_is_said(shown, template, row, remark):
    assert remark in shown([row], template)[2]


def test_quoted_text_that_a_template_would_take_for_true_is_refused(check, model_folder):
    model = {"name": model_folder(template=tiny.TEMPLATE + "{% if think %}<think>{% endif %}")}
    assert "takes the text 'no' for true" in check(model=model, data={"chat_template_kwargs": {"think": "no"}})[2]
    assert "does not use it" in check(model=model, data={"chat_template_kwargs": {"thinks": False}})[1].notes[-1]


def test_an_empty_template_file_gets_a_warning(check, tmp_path):
    (tmp_path / "chat.jinja").touch()
    notes = check(model={"chat_template": str(tmp_path / "chat.jinja")})[1].notes
    assert "Warning: model.chat_template: the file is empty, so the model is shown plain text." in notes
