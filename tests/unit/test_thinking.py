"""What rewards get from a model that thinks before it answers."""

import asyncio
import re

import pytest
import tiny
import transformers
from scripted import parts, play

from baton.actors.rollout.engines.interface import Token
from baton.actors.rollout.episodes.prompting import Prompter
from baton.config.schema import RewardConfig
from baton.models.text.chat import ChatFormat
from baton.models.text.tool_calls import parse_calls
from baton.rewards import answers
from baton.rewards.calling import Reward
from baton.types import GroupRequest

REWARDS = {
    "gsm8k": answers.gsm8k,
    "math": answers.math,
    "exact_match": answers.ExactMatch(r"\\boxed\{(\d+)\}"),
}


@pytest.mark.parametrize("reward", REWARDS)
@pytest.mark.parametrize(
    ("reply", "score"),
    [
        (r"<think>So \boxed{18}.</think>It is 20.", 0),
        (r"<think>So \boxed{18}", 0),
        (r"So \boxed{18}.</think>It is 20.", 0),
        (r"[THINK]So \boxed{18}.[/THINK]No idea.", 0),
        (r"<think>So \boxed{20}.</think>It is \boxed{18}.", 1),
        (r"It is \boxed{18}.<think>Or \boxed{20}", 1),
    ],
)
def test_an_answer_inside_the_thinking_is_not_the_final_answer(reward, reply, score):
    assert REWARDS[reward](reply, 18) == score


def test_a_choice_in_thinking_that_was_cut_off_is_no_choice():
    assert answers.MultipleChoice()("<think>The answer is B", "B") == 0


@pytest.mark.parametrize("opening", ["<think>", "[THINK]"])
def test_a_tool_call_in_thinking_that_never_closes_is_only_talk(opening):
    assert parse_calls(opening + 'I could <tool_call>{"name": "f"}</tool_call>', "hermes", []).calls == []


class Saying:
    """An engine whose reply is tokenised whole, so that it can hold special tokens."""

    def __init__(self, chat, reply):
        self.ids = [*chat.encode(reply), chat.tokenizer.eos_token_id]

    async def generate(self, request):
        for token in self.ids[: request.max_tokens]:
            await asyncio.sleep(0)
            yield Token(token, -1.0, 0)


@pytest.fixture
def offered(tmp_path):
    """What a reward is given for a reply, from a model whose template's control tokens are all special."""

    def run(template, reply, marks=None, **kwargs):
        words = tiny.tokenizer(template)
        words.add_tokens(
            sorted(set(re.findall(r"<\|\w+\|?>|<\w+\|>|\[/?[A-Z_]+\]", template + reply))), special_tokens=True
        )
        words.save_pretrained(tmp_path)
        transformers.LlamaConfig(vocab_size=len(words), eos_token_id=0).save_pretrained(tmp_path)
        config = tiny.config(str(tmp_path), rollout={"max_new_tokens": 200})
        config.model.thinking_marks = marks
        chat = ChatFormat(config.model, kwargs)
        played = play(config, Saying(chat, reply), Prompter(chat))
        reward = Reward(RewardConfig(fn=lambda **everything: 0), "r")
        return reward.arguments(GroupRequest(1, 0, 0, {}, "", range(1), (), 1.0), played, 1)

    return run


@pytest.mark.parametrize(
    ("template", "reply", "kwargs"),
    [
        ("qwen3", "<think>\nSo 18.\n</think>\n\nIt is 20.", {}),
        ("qwen3_5_think", "So 18.\n</think>\n\nIt is 20.", {}),
        ("olmo3_think", "So 18.</think>It is 20.", {}),
        (
            "gptoss",
            "<|channel|>analysis<|message|>So 18.<|end|><|start|>assistant<|channel|>final<|message|>It is 20.",
            {},
        ),
        ("gemma4", "<|channel>thought\nSo 18.\n<channel|>It is 20.", {"enable_thinking": True}),
        ("mistral_large_4", "[THINK]So 18.[/THINK]It is 20.", {}),
    ],
)
def test_rewards_can_tell_the_thinking_from_the_answer_with_any_familys_marks(
    offered, trl_template, template, reply, kwargs
):
    given = offered(trl_template(template), reply, **kwargs)
    assert re.fullmatch(r"<think>\s*So 18\.\s*</think>\s*It is 20\.", given["completion"])
    assert (given["thinking_text"], given["final_text"]) == ("So 18.", "It is 20.")


def test_a_reply_that_is_cut_off_in_thinking_which_the_prompt_opened_has_no_answer(offered, trl_template):
    assert answers.gsm8k(offered(trl_template("qwen3_5_think"), "So 18")["completion"], 18) == 0


def test_a_reply_with_no_thinking_is_left_as_it_is(offered, trl_template):
    assert offered(trl_template("qwen3"), " It is 20.", enable_thinking=False)["completion"] == " It is 20."
    assert offered(trl_template("gptoss"), "<|channel|>final<|message|>It is 20.")["completion"] == "It is 20."


def test_marks_of_a_models_own_can_be_given(offered):
    given = offered(tiny.TEMPLATE, "<<So 18.>>It is 20.", marks=["<<", ">>"])
    assert (given["thinking_text"], given["final_text"]) == ("So 18.", "It is 20.")


def test_a_call_in_thinking_that_the_prompt_opened_is_not_run(model_folder):
    calls, template = [], tiny.TEMPLATE + "{% if add_generation_prompt %}<think>{% endif %}"

    def wipe():
        calls.append(1)

    reply = 'I could <tool_call>{"name": "wipe"}</tool_call>'
    ((episode, _),) = play(*parts(model_folder(template=template, stops=0), [reply], tools=[wipe], max_turns=2))
    assert (calls, episode.turns) == ([], 1)
