import re

import pytest
import yaml
from harness import ROOT

from baton.config.load import load_config
from baton.config.save import public_tree
from baton.config.tree import dump_yaml
from baton.errors import ConfigError

BASE = "model: {name: m}\ndata: {train: rows.jsonl}\nrewards: [gsm8k]\n"


@pytest.fixture
def load(tmp_path):
    def from_text(text="", *overrides, base=BASE, encoding="utf-8"):
        (tmp_path / "config.yaml").write_bytes((base + text).encode(encoding))
        return load_config(tmp_path / "config.yaml", overrides)

    return from_text


def test_an_exponent_is_a_number_wherever_it_is_typed(load):
    base = BASE.replace("[gsm8k]", "[{fn: f, args: {a: 1e-5, deep: [2E3]}}]")
    config = load("train: {lr: 1e-5}", "algorithm.kl_coef=1e-5", "rewards.0.args.b=1e-5", base=base)
    assert config.train.lr == config.algorithm.kl_coef == 1e-5
    assert config.rewards[0].args == {"a": 1e-5, "b": 1e-5, "deep": [2000.0]}


def test_text_that_looks_like_something_else_stays_text(load):
    config = load("env: {A: 007, B: no, C: 12:30, D: 2026-01-02, E: 1, F: true}", "data.prompt_template={q} # a: b")
    assert list(config.env.values()) == ["007", "no", "12:30", "2026-01-02", "1", "true"]
    assert config.data.prompt_template == "{q} # a: b"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_windows_encodings_and_line_endings_read_the_same(load, encoding):
    assert load("mlflow: {experiment: Größe}\r\n\r\n", base=BASE.replace("\n", "\r\n"), encoding=encoding) == load(
        "mlflow: {experiment: Größe}"
    )


def test_references_follow_overrides_and_anchors_are_not_shared(load, monkeypatch):
    monkeypatch.setenv("WHO", "me")
    text = "variables: {n: 3}\noutput_dir: runs/${env:WHO}-${variables.n}-$${x}\ntrain: &a {replicas: '${variables.n}'}\nrollout: *a\n"
    config = load(text, "variables.n=5", "rollout.replicas=2")
    assert (config.output_dir, config.train.replicas, config.rollout.replicas) == ("runs/me-5-${x}", 5, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {lrr: 1}", "train.lrr: unknown key. Did you mean 'train.lr'?"),
        ("Train: {}", "Did you mean 'train'?"),
        ("rollout: {steps: 1}", "Did you mean 'train.steps'?"),
        ("rollout: {top_p: 0.8}", "rollout.top_p: not supported"),
        ("rollout: {top_k: 5}", "rollout.top_k: not supported"),
        ("rollout: {temperature: 0}", "rollout.temperature: expected greater than 0"),
        ("train: {lr: fast}", "train.lr: expected a valid number"),
        ("train: {lr: nan}", "train.lr: expected a finite number"),
        ("train: {steps: true}", "train.steps: expected a number, got true"),
        ("train: {steps: 1.5}", "train.steps: expected a valid integer"),
        ("env: {V: 1.10}", "env.V: put this number in quotes"),
        ("train: 3", "train: expected a mapping"),
        ("seed: 1\nseed: 2", "line 5: not valid YAML: 'seed' is given twice"),
        ("seed: [", "not valid YAML"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("seed: ${train.stepz}\ntrain: {steps: 1}", "Did you mean 'steps'?"),
        ("seed: ${output_dir}\noutput_dir: ${seed}", "form a loop"),
        ("seed: ${env:NOT_SET_ANYWHERE}", "NOT_SET_ANYWHERE is not set"),
        ("rollout: {engine: torch, pipeline_parallel: 2}", "rollout.pipeline_parallel needs vLLM's async engine"),
        ("cluster: {colocate: true}\nalgorithm: {max_staleness: 1}", "cannot be combined with algorithm.max_staleness"),
        ("rollout: {tools: ['a.py:f']}", "rollout.max_turns"),
        ("train: {composer: {callbacks: {LRMonitor: {}}}}", "Set train.backend: composer"),
        pytest.param("#" * 300_000, "at most 256 KiB", id="size"),
        pytest.param("env: " + "[" * 5000 + "]" * 5000, "nest at most 32", id="depth"),
        pytest.param(
            "variables:\n  - &a0 [x, x]\n" + "".join(f"  - &a{i + 1} [*a{i}, *a{i}]\n" for i in range(25)),
            "50,000 values",
            id="anchors",
        ),
    ],
)
def test_a_mistake_is_refused_with_its_key_and_cause(load, text, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(text)


def test_merges_of_merges_do_not_multiply(load):
    doubling = "".join(f"  - &a{i + 1} {{<<: [*a{i}, *a{i}]}}\n" for i in range(40))
    assert load(f"variables:\n  - &a0 {{steps: 7}}\n{doubling}train: *a40").train.steps == 7


def test_every_problem_is_reported_at_once(load):
    with pytest.raises(ConfigError) as refusal:
        load("train: {lr: -1, optimiser: sgd}\nseed: x", "rewards.0.wieght=1")
    assert len(refusal.value.problems) == 4


def test_the_saved_config_loads_as_the_same_and_holds_no_secret(load, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", "sk-0123456789abcdef")
    monkeypatch.setenv("TRACKING_URI_PASSWORD", "pa55")
    monkeypatch.setenv("HF_TOKEN", "hf_x")
    text = "env: {HF_TOKEN: hf_x, A: '1e5', B: 'Bearer ${env:JUDGE_TOKEN}', C: '$${x}'}\nmlflow: {tracking_uri: 'postgresql://me:pa55@db/x'}"
    config = load(text, "rewards.0.args={api_key: '${env:JUDGE_TOKEN}', think_token: </think>}")
    saved = dump_yaml(public_tree(config))
    assert not re.search("sk-0|pa55|hf_x", saved)
    assert load(base=saved) == config


@pytest.mark.parametrize(
    "path",
    sorted([*ROOT.glob("yamls/*.yaml"), *ROOT.glob("examples/*/*.yaml")]),
    ids=lambda path: str(path.relative_to(ROOT)),
)
def test_every_shipped_config_loads(path):
    assert load_config(path).output_dir.startswith("runs/")


@pytest.mark.parametrize("platform", ["databricks", "mosaicml"])
def test_a_job_files_parameters_are_laid_over_the_config_that_it_runs(platform, tmp_path):
    job = yaml.safe_load((ROOT / f"yamls/jobs/{platform}.yaml").read_text())
    (tmp_path / "parameters.yaml").write_text(yaml.dump(job["parameters"]))
    config = load_config(ROOT / job["command"].split()[-1], parameters=tmp_path / "parameters.yaml")
    assert (config.mlflow.tracking_uri, config.checkpoint.every) == ("databricks", 20)


def test_the_config_reference_is_up_to_date():
    import runpy

    assert (ROOT / "docs/config.md").read_text() == runpy.run_path(str(ROOT / "docs/make_config.py"))["page"]()


@pytest.mark.parametrize(
    "args",
    [
        "{PGPASSWORD: s3cret}",
        "{authToken: s3cret}",
        "{password: 5353535}",
        "{credentials: {pass: s3cret}}",
        "{headers: {X-Signature: s3cret}}",
        "{url: 'https://s3cret0123456789abc@host'}",
        "{url: 'db://me:s3cret/x@host'}",
    ],
)
def test_secrets_are_recognised_however_they_are_named(load, args):
    assert not re.search("s3cret|5353535", dump_yaml(public_tree(load("", f"rewards.0.args={args}"))))


def test_a_tilde_is_the_home_folder(load, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    config = load("output_dir: ~/run\ncheckpoint: {dir: ~/saves}", "rewards.0.fn=~/a.py:f")
    assert (config.output_dir, config.checkpoint.dir, config.rewards[0].fn) == (
        "/home/me/run",
        "/home/me/saves",
        "/home/me/a.py:f",
    )
