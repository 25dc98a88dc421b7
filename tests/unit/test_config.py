import re

import pytest
import yaml
from harness import BASE, ROOT

from baton.config.hints import RENAMED
from baton.config.load import config_keys, load_config
from baton.config.save import changed_keys, public_tree
from baton.config.tree import dump_yaml
from baton.errors import ConfigError


def test_an_exponent_is_a_number_wherever_it_is_typed(load):
    base = BASE.replace("[gsm8k]", "[{fn: f, args: {a: 1e-5, deep: [2E3]}}]")
    config = load("train: {lr: 1e-5}", "algorithm.kl_coef=1e-5", "rewards.0.args.b=1e-5", base=base)
    assert config.train.lr == config.algorithm.kl_coef == 1e-5
    assert config.rewards[0].args == {"a": 1e-5, "b": 1e-5, "deep": [2000.0]}


def test_text_that_looks_like_something_else_stays_text(load):
    config = load("env: {A: 007, B: no, C: 12:30, D: 2026-01-02, E: 1, F: true}", "data.prompt_template={q} # a: b")
    assert list(config.env.values()) == ["007", "no", "12:30", "2026-01-02", "1", "true"]
    assert config.data.prompt_template == "{q} # a: b"


@pytest.mark.parametrize("typed", ["1.10", "2024_01_10", "1e5", "no", "+7"])
def test_a_key_that_takes_text_gets_it_as_it_was_typed(load, typed):
    in_file = load(f"output_dir: {typed}\nmlflow: {{run_name: {typed}}}")
    assert in_file.output_dir == in_file.mlflow.run_name == typed
    assert (
        in_file
        == load("", f"output_dir={typed}", f"mlflow.run_name={typed}")
        == load(base=dump_yaml(public_tree(in_file)))
    )


def test_no_is_false_for_a_chat_template_unless_it_is_quoted(load):
    base = BASE.replace("rows.jsonl", "rows.jsonl, chat_template_kwargs: {enable_thinking: no, language: 'no'}")
    assert load(base=base).data.chat_template_kwargs == {"enable_thinking": False, "language": "no"}


def test_an_optional_variable_that_is_not_set_leaves_its_key_at_the_default(load, monkeypatch):
    assert load("train: {lr: '${env:RATE?}'}") == load()
    monkeypatch.setenv("RATE", "0.5")
    assert load("train: {lr: '${env:RATE?}'}").train.lr == 0.5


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
        ("train: {epochs: 3}", "Did you mean 'train.passes'? It counts passes over the data."),
        ("num_train_epochs: 3", "Did you mean 'train.passes'?"),
        ("train: {adam_beta1: 0.9}", "Did you mean 'train.betas'?"),
        ("train: {beta: 0.04}", "Did you mean 'algorithm.kl_coef'?"),
        ("train: {epsilon: 1e-6}", "Did you mean 'train.eps'?"),
        ("algorithm: {epsilon: 0.2}", "Did you mean 'algorithm.clip_low'?"),
        ("report_to: wandb", "report_to: unknown key. Did you mean 'loggers'?"),
        ("trian: {steps: 1}", "Did you mean 'train'?"),
        ("Train: {lr: 1}", "Did you mean 'train'?"),
        (
            "actor_rollout_ref: {rollout: {n: 8}, actor: {optim: {lr: 1}}}",
            "actor_rollout_ref.rollout.n is rollout.generations_per_prompt, actor_rollout_ref.actor.optim.lr is train.lr.",
        ),
        ("grpo: {num_prompts_per_step: 8}", "grpo.num_prompts_per_step is train.prompts_per_step"),
        ("lora: {rank: 4, targets: q_proj}", "lora.targets: expected a valid list"),
        ("rollout: {min_p: 0.1}", "rollout.min_p: not supported"),
        ("top_p: 0.8", "Did you mean 'rollout.top_p'?"),
        ("tasks: {a: {wieght: 2}}", "tasks.a.wieght: unknown key. Did you mean 'weight'?"),
        ("tasks: {a: {train: a.jsonl}}", "Did you mean 'data.train', under the task?"),
        ("tasks: {a: {max_tokens: 9}}", "Did you mean 'rollout.max_new_tokens', under the task?"),
        ("tasks: {a: {train: {lr: 1}}}", "Other sections go at the top level"),
        ("tasks: {a: {rewards: [{fn: code, scoring: all}]}}", "The function's own arguments go under args."),
        ("tasks: {a: {rewards: [{fn: code, reward_kwargs: {}}]}}", "Did you mean 'args'?"),
        ("loggers: [{name: wandb, project: a}]", "It takes name, args. The logger's own arguments go under args."),
        ("rollout: {stop: ['']}", "rollout.stop: an empty string"),
        ("eval: {stop: [a, '']}", "eval.stop: an empty string"),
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
        ("seed: !!bool x", "not valid YAML"),
        ("output_dir: dbfs:/x", "output_dir: give the path at which Databricks mounts this: /dbfs/x"),
        (
            "checkpoint: {dir: 'dbfs:/Volumes/a/b'}",
            "checkpoint.dir: give the path at which Databricks mounts this: /Volumes/a/b",
        ),
        ("checkpoint: {dir: 's3:/bucket'}", "Start it with s3://"),
        ("output_dir: gs:/bucket", "must be a folder on the first node"),
        ("rollout: {environment_kind: turns}", "Set rollout.environment"),
        ("seed: ${train.stepz}\ntrain: {steps: 1}", "Did you mean 'steps'?"),
        ("seed: ${output_dir}\noutput_dir: ${seed}", "form a loop"),
        ("seed: ${env:NOT_SET_ANYWHERE}", "NOT_SET_ANYWHERE is not set"),
        ("rollout: {engine: torch, pipeline_parallel: 2}", "rollout.pipeline_parallel needs vLLM's async engine"),
        ("health: {max_rollbacks: 1}\ncheckpoint: {every: null}", "a rollback would lose the whole run"),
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


def test_the_length_of_a_run_is_the_latest_layers_steps_or_passes(load):
    assert load("train: {steps: 7}", "train.passes=2").train.passes == 2
    by_steps = load("train: {passes: 2}", "train.steps=7").train
    assert (by_steps.steps, by_steps.passes) == (7, None)
    assert load("train: {steps: 7, passes: 2}", "train.passes=null").train.steps == 7
    for layers in (["train: {steps: 7, passes: 2}"], ["", "train.steps=7", "train.passes=2"]):
        with pytest.raises(ConfigError, match="both give the length of the run"):
            load(*layers)
    by_passes = load("train: {passes: 2}")
    assert load(base=dump_yaml(public_tree(by_passes))) == by_passes


def test_a_function_can_be_laid_over_a_config_and_is_saved_by_name():
    config = load_config(yaml.safe_load(BASE), ["train.step=a.py:f", "train.lr=1"], extra={"train": {"step": re.sub}})
    assert (config.train.step, config.train.lr) == (re.sub, 1)
    assert public_tree(config)["train"]["step"] == "re:sub"


def test_data_is_required_unless_the_caller_needs_none():
    tree = {"model": {"name": "m"}, "rewards": ["gsm8k"]}
    with pytest.raises(ConfigError, match="data: this key is required"):
        load_config(tree)
    config = load_config(tree, ["data.system_prompt=Hi"], needs_data=False)
    assert (config.data.train, config.data.system_prompt) == ("", "Hi")
    assert load_config(public_tree(config), needs_data=False) == config


def test_a_key_that_a_saved_config_lacks_has_changed_only_once_it_is_set():
    path = ROOT / "tests/fixtures/format-1/run/config.yaml"
    saved = yaml.safe_load(path.read_text())
    assert changed_keys(saved, load_config(path)) == []
    changed = load_config(path, ["train.eps=1e-6", "rewards.0.factory=true", "seed=1"])
    assert set(changed_keys(saved, changed)) == {"train.eps", "rewards.0.factory", "seed"}


def test_every_hint_names_a_key_that_exists():
    assert RENAMED.keys() <= dict(config_keys()).keys()


def test_merges_of_merges_do_not_multiply(load):
    doubling = "".join(f"  - &a{i + 1} {{<<: [*a{i}, *a{i}]}}\n" for i in range(40))
    assert load(f"variables:\n  - &a0 {{steps: 7}}\n{doubling}train: *a40").train.steps == 7


def test_every_problem_is_reported_at_once(load):
    with pytest.raises(ConfigError) as refusal:
        load("train: {lr: -1, optimiser: sgd}\nseed: x", "rewards.0.wieght=1")
    assert len(refusal.value.problems) == 4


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


def test_the_job_files_keep_what_their_platforms_would_refuse_or_lose():
    databricks, mosaic = (
        yaml.safe_load((ROOT / f"yamls/jobs/{name}.yaml").read_text()) for name in ("databricks", "mosaicml")
    )
    assert databricks["environment"].keys() == {"version", "dependencies"}
    assert databricks["parameters"]["output_dir"].startswith("/Volumes/")
    assert all(mosaic["parameters"]["checkpoint"][key].startswith("s3://") for key in ("dir", "export_dir"))


def test_the_config_reference_is_up_to_date():
    import runpy

    assert (ROOT / "docs/config.md").read_text() == runpy.run_path(str(ROOT / "docs/make_config.py"))["page"]()


def test_a_tilde_is_the_home_folder(load, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    config = load("output_dir: ~/run\ncheckpoint: {dir: ~/saves}", "rewards.0.fn=~/a.py:f")
    assert (config.output_dir, config.checkpoint.dir, config.rewards[0].fn) == (
        "/home/me/run",
        "/home/me/saves",
        "/home/me/a.py:f",
    )
