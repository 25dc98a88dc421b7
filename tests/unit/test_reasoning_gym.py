"""reasoning-gym as a source of rows and as a reward."""

import sys

import pytest

from baton.config.schema import RewardConfig
from baton.controller.data.generated import rows_of
from baton.controller.data.rows import Rows
from baton.errors import ConfigError
from baton.rewards.calling import Reward
from baton.rewards.gym import ReasoningGym, needs_sandbox

reasoning_gym = pytest.importorskip("reasoning_gym")

EVALUATE_THE_REPLY = (
    *("binary_matrix", "n_queens", "spiral_matrix", "string_insertion"),
    *("countdown", "intermediate_integration", "polynomial_multiplication", "puzzle24", "simple_integration"),
)


def rows(name, size=1, held_out=False, seed=0, **options):
    return list(rows_of(name, held_out, size, seed, options))


@pytest.fixture(scope="module")
def reward():
    made = ReasoningGym(timeout=30)
    yield made
    made._end()


def test_held_out_questions_are_never_trained_on_even_when_there_are_few():
    def questions(**how):
        small = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}
        return {row["question"] for row in rows("chain_sum", 600, **small, **how)}

    held_out = questions(held_out=True)
    assert len(held_out) > 20 and not held_out & (questions() | questions(seed=1))


def test_neighbouring_seeds_give_other_rows_and_a_larger_size_only_adds():
    first, second = ([row["question"] for row in rows("leg_counting", 20, seed=seed)] for seed in (0, 1))
    assert not set(first) & set(second)
    assert [row["question"] for row in rows("leg_counting", 30)][:20] == first


@pytest.mark.slow
def test_rows_do_not_depend_on_the_hash_seed_of_the_process(monkeypatch):
    made = []
    for hash_seed in ("1", "2"):
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        made.append(list(Rows("reasoning-gym:ransom_note", "train", None, [], "data.train", options={"size": 20})))
    assert made[0] == made[1] and len(made[0]) == 20
    assert made[0][0]["prompt"].startswith(made[0][0]["question"].rstrip())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("leg_countin", {}, "Did you mean 'leg_counting'"),
        ("leg_counting", {"max_animal": 3}, "Did you mean 'max_animals'"),
        ("leg_counting", {"min_animals": -1}, "refuses these options"),
        ("composite", {}, "tasks"),
    ],
)
def test_mistakes_are_named(name, options, message):
    with pytest.raises(ConfigError, match=message):
        rows(name, **options)


def test_a_bad_size_options_for_a_file_and_a_missing_package_are_refused(monkeypatch):
    with pytest.raises(ConfigError, match=r"data\.train: the option 'size'"):
        Rows("reasoning-gym:leg_counting", "train", None, [], "data.train", options={"size": 10**9})
    with pytest.raises(ConfigError, match="options are for"):
        Rows("rows.jsonl", "train", None, [], "data.train", options={"size": 1})
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(ConfigError, match=r"pip install.*\[reasoning-gym\]"):
        Rows("reasoning-gym:leg_counting", "train", None, [], "data.train")
    with pytest.raises(ConfigError, match=r"pip install.*\[reasoning-gym\]"):
        Reward(RewardConfig(fn="reasoning_gym"), "rewards.0").check(["prompt"])


@pytest.mark.parametrize("name", ["leg_counting", "prime_factorization", "rearc", *EVALUATE_THE_REPLY])
def test_the_gold_answer_scores_one_and_words_do_not(name, reward):
    (row,) = rows(name)
    assert needs_sandbox(name) == (name in EVALUATE_THE_REPLY)
    assert reward(f"<think><answer>no</answer></think>So: <answer>\n{row['answer']}\n</answer>", row) == 1
    assert reward(f"<think><answer>{row['answer']}</answer></think>I do not know", row) <= 0.01


@pytest.mark.parametrize("name", EVALUATE_THE_REPLY)
def test_a_reply_that_is_code_neither_runs_nor_reads_the_answer(name, reward, tmp_path):
    (row,) = rows(name)
    for reply in (
        f"__import__('os').mkdir({str(tmp_path / 'made')!r})",
        "[__import__('os').write(fd, b'[1, null]') for fd in (5,)] and __import__('os')._exit(0)",
        "[line.split() for line in entry['answer'].splitlines()]",
        f"integrate({row['metadata'].get('integrand')})",
    ):
        assert reward(reply, row) <= 0.01
    assert list(tmp_path.iterdir()) == []


def test_the_scorers_own_partial_credit_for_a_list_is_kept(reward):
    (row,) = rows("spiral_matrix")
    reply = str([int(number) for number in row["answer"].split()])
    assert 0 < reward(reply, row) == reasoning_gym.get_score_answer_fn("spiral_matrix")(reply, row) < 1


def test_a_formula_that_takes_too_long_scores_zero_and_the_next_is_scored(reward, monkeypatch):
    (row,) = rows("countdown")
    with monkeypatch.context() as patch:
        patch.setattr(reward, "timeout", 0.2)
        assert reward("9**9**8", row) == 0
    assert reward(row["answer"], row) == 1


def test_only_a_scorer_that_evaluates_needs_bubblewrap(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    loaded = Reward(RewardConfig(fn="reasoning_gym"), "rewards.0")
    assert loaded.remark_on("gym", rows("leg_counting")[0]) is None
    assert "no score" in loaded.remark_on("gym", {"prompt": "Hello", "answer": "1"})
    with pytest.raises(ConfigError, match="apt-get install"):
        loaded.remark_on("gym", rows("countdown")[0])
