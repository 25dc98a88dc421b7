import gzip
import json
import re

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from harness import TASKS

from baton.config.schema import DataConfig
from baton.controller.data.draws import PromptSource
from baton.controller.data.prompts import make_prompt
from baton.controller.data.rows import Rows
from baton.errors import ConfigError

ROWS = [
    {"prompt": 'Größe, "x";\ny?', "answer": "007"},
    {"prompt": "NA", "answer": "1,000"},
    {"prompt": "When?", "answer": "2020-01-01"},
]
CSV = 'prompt,answer\n"Größe, ""x"";\ny?",007\nNA,"1,000"\nWhen?,2020-01-01\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(path, split="train"):
    return list(Rows(str(path), split, None, ["prompt", "answer"], "data.train"))


@pytest.mark.parametrize(
    ("name", "content"),
    {
        "plain.jsonl": JSONL.encode(),
        "bom-crlf-blank.jsonl": ("\n" + JSONL + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
        "wide.jsonl": JSONL.encode("utf-16"),
        "packed.jsonl.gz": gzip.compress(JSONL.encode()),
        "lines.json": JSONL.encode(),
        "array.JSON": json.dumps(ROWS, indent=2).encode(),
        "plain.csv": CSV.encode(),
        "X.CSV.GZ": gzip.compress(CSV.encode()),
        "data [1].jsonl": JSONL.encode(),
        "joined.csv": CSV.replace("NA,", "prompt,answer\nNA,").encode(),
        "joined-with-marks.csv": CSV.replace("NA,", "\ufeffprompt,answer\nNA,").encode("utf-8-sig"),
        "joined-with-marks.jsonl": JSONL.replace("\n", "\n\ufeff").encode("utf-8-sig"),
        "quoted.tsv": pandas.DataFrame(ROWS).to_csv(sep="\t", index=False).encode(),
        "wide.csv": CSV.replace("\n", "\r\n").encode("utf-16"),
        "title.csv": ("My prompts, week 3\n,\n" + CSV.replace("prompt,answer", "Prompt,ANSWER") + ",\n\n").encode(
            "utf-8-sig"
        ),
        "semicolons.csv": 'sep=;\nprompt;answer\n"Größe, ""x"";\ny?";007\nNA;1,000\nWhen?;2020-01-01'.encode(),
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_as_people_save_them_give_the_same_rows(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == ROWS


def test_parquet_saved_data_sets_and_folders(tmp_path):
    data = datasets.Dataset.from_list(ROWS)
    data.to_parquet(tmp_path / "folder/test-00000.parquet")
    (tmp_path / "folder/train.jsonl").write_text(JSONL * 2)
    datasets.DatasetDict(test=data).save_to_disk(tmp_path / "saved")
    assert (
        read(tmp_path / "folder/test-00000.parquet")
        == read(tmp_path / "saved", "test")
        == read(tmp_path / "folder", "test")
        == ROWS
    )
    assert read(tmp_path / "folder") == ROWS * 2
    with pytest.raises(ConfigError, match=r"no split 'train'.*\['test'\]"):
        read(tmp_path / "saved")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL.encode() + b"{oops\n", "line 4: not valid JSON"),
        ("a.jsonl", b'"text"\n', "line 1: expected an object"),
        ("a.jsonl", b"\n", "has no rows"),
        ("a.jsonl", b'{"a":' * 100_000, "nested too deeply"),
        ("a.jsonl", b'{"a": "' + b"x" * (5 << 20), "at most 4 MiB"),
        ("a.csv", CSV.encode("latin-1"), "Save it as UTF-8"),
        ("a.csv", b"prompt,answer\nHow much?,1,000\n", "line 2: 3 values under 2 columns"),
        ("a.csv", b'prompt,answer\n"open,1\n', "unexpected end of data"),
        ("a.csv", b"prompt,answer\nHi,1\nanswer,prompt\n2,Ho\n", "line 3: a second header"),
        ("a.json", pandas.DataFrame(ROWS).to_json().encode(), 'orient="records"'),
        ("a.json", json.dumps(pandas.DataFrame(ROWS).to_dict("list")).encode(), "holds a whole table"),
        ("a.parquet", b"not parquet", "cannot read"),
        ("a.xlsx", b"PK", "Save it as one of those"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=re.escape(message)):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("content", "prompts"),
    [
        ('prompt\tanswer\n"Hello" in French?\tBonjour\n', ['"Hello" in French?']),
        ("prompt\nWell, what?\nOne, two, three\n", ["Well, what?", "One, two, three"]),
        ('prompt\tanswer\n"Open\t1\nPlain\t2\nSix inches is 6"\t3\n', ['"Open', "Plain", 'Six inches is 6"']),
    ],
)
def test_a_tab_separated_file_may_have_no_quoting_at_all(tmp_path, content, prompts):
    (tmp_path / "a.tsv").write_text(content)
    assert [row["prompt"] for row in read(tmp_path / "a.tsv")] == prompts


def test_a_stray_quote_that_may_have_joined_rows_is_pointed_out(check, tmp_path):
    (tmp_path / "a.csv").write_text('prompt,answer\n"Open,1\nPlain,2\nSix inches is 6",3\n')
    _, checked, _ = check(data={"train": str(tmp_path / "a.csv")})
    assert "line 4: a quoted value that ends here spans lines" in "\n".join(checked.notes)


def test_a_header_that_a_reward_maps_matches_in_any_case(check, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,Solution\nHi,7\n")
    rewards = [{"fn": "gsm8k", "columns": {"answer": "solution"}}]
    _, checked, problems = check(data={"train": str(tmp_path / "a.csv")}, rewards=rewards)
    assert (problems, checked.train_sets[0].rows[0]["solution"]) == ("", "7")


def test_parquet_values_keep_the_types_of_their_own_file(tmp_path):
    tags = pyarrow.array([[("a", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int64()))
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a"], "answer": [7]}), tmp_path / "data [1].parquet")
    pyarrow.parquet.write_table(
        pyarrow.table({"prompt": ["b"], "answer": ["007"], "tags": tags}), tmp_path / "data [2].parquet"
    )
    assert read(tmp_path) == [{"prompt": "a", "answer": 7}, {"prompt": "b", "answer": "007", "tags": {"a": 1}}]


def test_parquet_columns_of_json_are_decoded(tmp_path):
    rows = [{"prompt": "a", "info": {"n": 1}, "calls": [{"x": [1]}, {"y": "z"}]}]
    features = {"prompt": datasets.Value("string"), "info": datasets.Json(), "calls": datasets.List(datasets.Json())}
    datasets.Dataset.from_list(rows, datasets.Features(features)).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == rows


def folder_of(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"prompt\n{name}\n" if name.endswith(".csv") else json.dumps({"prompt": name}))
    return root


@pytest.mark.parametrize(
    ("trained", "others"),
    [
        (["retrieval.jsonl"], []),
        (["latest.jsonl"], []),
        (["train_test_split/train.csv"], ["train_test_split/test.csv"]),
        (["training.csv"], ["holdout.csv"]),
        (["train.csv", "train2.csv"], ["valid.csv"]),
        (["train/a.csv", "train/b.csv"], ["test/a.csv", ".ipynb_checkpoints/train.csv"]),
        (["myTrainSet.csv"], ["myTestSet.csv"]),
    ],
)
def test_a_folders_training_files_are_those_that_were_meant(tmp_path, trained, others):
    assert [row["prompt"] for row in read(folder_of(tmp_path, trained + others))] == trained


@pytest.mark.parametrize(
    "names", [["train_test.csv"], ["rows.csv", "holdout.csv"], ["mytrain.csv", "mytest.csv"], ["train/test.csv"]]
)
def test_a_folder_whose_names_leave_a_doubt_is_refused(tmp_path, names):
    with pytest.raises(ConfigError, match="Name the file itself"):
        read(folder_of(tmp_path, names))


def test_the_files_that_were_read_are_named_and_so_is_an_overlap_with_the_held_out_rows(check, tmp_path):
    folder = folder_of(tmp_path / "data", ["train.csv", "test.csv"])
    notes = check(data={"train": str(folder), "eval": str(folder)})[1].notes
    assert notes[0] == f"data.train: 1 row from {folder}/train.csv (not from test.csv)."
    assert not any("Warning" in note for note in notes)
    notes = check(data={"train": str(folder), "eval": str(folder / "train.csv")})[1].notes
    assert "1 of the 1 prompts in data.eval are also in data.train" in notes[-1]


@pytest.mark.parametrize(
    ("keys", "asked"),
    [
        ({"eval": "org/b"}, [("org/a", "main", None), ("org/b", None, None)]),
        ({"eval": "org/a", "revision": "v1"}, [("org/a", "main", "v1")] * 2),
        (
            {"eval": "org/b", "revision": "v1", "eval_subset": "hard", "eval_revision": "v2"},
            [("org/a", "main", "v1"), ("org/b", "hard", "v2")],
        ),
    ],
)
def test_each_hub_data_set_gets_its_own_subset_and_revision(check, monkeypatch, keys, asked):
    calls, splits = [], dict.fromkeys(["train", "test"], datasets.Dataset.from_list(ROWS))
    monkeypatch.setattr(datasets, "get_dataset_config_names", lambda *_, **__: ["default"])
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *names, revision=None: calls.append((*names, revision)) or splits
    )
    assert check(data={"train": "org/a", "subset": "main"} | keys)[2] == ""
    assert calls == asked


def test_terminal_escapes_in_a_columns_name_stay_text(check):
    *_, problems = check([{"\x1b]0;title\x07\x1b[2J": "x"}])
    assert r"\x1b]0;title\x07\x1b[2J" in str(ConfigError(problems))


def test_a_template_fills_columns_and_leaves_other_braces_and_the_rows_own_text_alone():
    config = DataConfig(train="", prompt_template=r'{q} in \boxed{} or {{q}} as {"a": {"b": 1}}')
    assert make_prompt({"q": "{secret}", "secret": 1}, config) == r'{secret} in \boxed{} or {q} as {"a": {"b": 1}}'


def test_every_problem_in_rows_rewards_and_model_is_reported_at_once(check):
    rows = [
        {"prompt": "ok", "answer": 1},
        {"prompt": " ", "answer": 1},
        {"Prompt": "x"},
        {"prompt": "z" * 100, "answer": 1},
        {"prompt": "ok"},
    ]
    rewards = ["gsm8k", "gsm9k", f"{TASKS}:varried", {"fn": lambda anser: 0}]
    *_, problems = check(
        rows,
        rewards=rewards,
        model={"max_context": 64},
        rollout={"engine": "vllm", "tensor_parallel": 3, "pipeline_parallel": 4},
    )
    for expected in (
        "row 1 (counting from 0): the prompt is empty",
        "row 2 (counting from 0): there is no column 'prompt'. Did you mean 'Prompt'?",
        "row 3 (counting from 0): the prompt leaves no room",
        "row 4 (counting from 0): there is no column 'answer'",
        "Did you mean 'gsm8k'?",
        "Did you mean 'varied'?",
        "parameter 'anser'. Did you mean 'answer'?",
        "cannot be split 3 ways. Use one of [1, 2, 4]",
        "only 2 layers",
    ):
        assert expected in problems


def test_long_prompts_can_be_skipped_with_a_count(check):
    rows = [
        {"prompt": "z" * 100},
        {"prompt": [{"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": None}]},
    ]
    config, checked, _ = check(rows, model={"max_context": 64}, data={"long_prompts": "skip"})
    assert "skipping 1 of 2 rows" in checked.notes[0]
    request = PromptSource(config, checked.train_sets).block(1)[0]
    assert (request.row, request.prompt) == (1, [{"role": "user", "content": "Hi"}])


def test_each_pass_draws_every_row_once_in_a_seeded_order_that_a_resume_continues(check):
    def draws(seed, first=1):
        config, checked, _ = check([{"prompt": f"{i}"} for i in range(9)], seed=seed, data={"shuffle": True})
        source = PromptSource(config, checked.train_sets, 3 * (first - 1))
        return [(request.row, request.seed) for step in range(first, 7) for request in source.block(step)]

    rows = [row for row, _ in draws(0)]
    assert sorted(rows[:9]) == sorted(rows[9:]) == list(range(9))
    assert rows[:9] != rows[9:]
    assert draws(0, first=3) == draws(0)[6:]
    assert len({seed for _, seed in draws(0) + draws(1)}) == 36


def test_a_model_with_code_of_its_own_is_not_trusted_unless_asked(check, tmp_path):
    (tmp_path / "m").mkdir()
    (tmp_path / "m/config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (tmp_path / "m/own.py").write_text("raise SystemExit('ran')")
    assert "set model.trust_remote_code: true" in check(ROWS, model={"name": str(tmp_path / "m")})[2]


def test_a_folder_never_stands_in_for_a_split_that_it_lacks(tmp_path):
    (tmp_path / "fold1.jsonl").write_text(JSONL)
    (tmp_path / "fold2.jsonl").write_text(JSONL * 2)
    assert (read(tmp_path, "fold1"), read(tmp_path)) == (ROWS, ROWS * 3)
    with pytest.raises(ConfigError, match="with 'test' in its name"):
        read(tmp_path, "test")


def test_an_environments_columns_are_checked_on_every_row(check):
    *_, problems = check([ROWS[0], {"prompt": "Hi"}], rollout={"environment": f"{TASKS}:Maze"})
    assert "row 1 (counting from 0): there is no column 'answer'" in problems
