"""What the saved config, and so the report and MLflow, show of a config."""

import re

import pytest

from baton.config.save import public_tree
from baton.config.tree import dump_yaml
from baton.errors import ConfigError


def saved(config):
    return dump_yaml(public_tree(config))


def test_the_saved_config_loads_as_the_same_and_holds_no_secret(load, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", "sk-0123456789abcdef")
    monkeypatch.setenv("TRACKING_URI_PASSWORD", "pa55")
    monkeypatch.setenv("HF_TOKEN", "hf_x")
    text = "env: {HF_TOKEN: hf_x, A: '1e5', B: 'Bearer ${env:JUDGE_TOKEN}', C: '$${x}'}\nmlflow: {tracking_uri: 'postgresql://me:pa55@db/x'}"
    config = load(text, "rewards.0.args={api_key: '${env:JUDGE_TOKEN}', think_token: </think>}")
    assert not re.search("sk-0|pa55|hf_x", saved(config))
    assert load(base=saved(config)) == config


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
    assert not re.search("s3cret|5353535", saved(load("", f"rewards.0.args={args}")))


@pytest.mark.parametrize(
    "text",
    [
        "env: {GITHUB_PAT: '${env:ANYTHING}'}",
        "env: {DB_PASS: '${env:ANYTHING}'}",
        "env: {STORE: 'Server=db;User=me;Pw=${env:ANYTHING}'}",
        "variables: {v: '${env:ANYTHING}'}\nenv: {A: 'x-${variables.v}'}",
        "mlflow: {tracking_uri: 'https://host/${env:ANYTHING}'}",
        "rollout: {engine_args: {nested: [{any: '${env:ANYTHING}'}]}}",
        "output_dir: runs/${env:ANYTHING}",
    ],
)
def test_what_came_from_a_variable_is_saved_as_the_reference_whatever_its_name(load, monkeypatch, text):
    monkeypatch.setenv("ANYTHING", "s3cret")
    config = load(text)
    assert "s3cret" not in saved(config)
    assert "${env:ANYTHING}" in saved(config)
    assert load(base=saved(config)) == config


@pytest.mark.parametrize(
    "env", ["{GITHUB_PAT: s3cret}", "{DB_PASS: s3cret}", "{STORE: 'Server=db;Password=s3cret;'}", "{HF_TOKEN: s3cret}"]
)
def test_a_typed_secret_is_left_out_and_the_saved_config_loads_without_it(load, env):
    text = saved(load(f"env: {env}"))
    assert "s3cret" not in text
    assert "s3cret" not in str(load(base=text).env)


@pytest.mark.parametrize("args", ["{solution_key: answer}", "{max_token: 1}", "{stop_token: END}", "{sort_key: id}"])
def test_an_ordinary_argument_is_not_taken_for_a_secret(load, monkeypatch, args):
    monkeypatch.setenv("SOME_TOKEN", "1")
    config = load("", f"rewards.0.args={args}")
    assert public_tree(config)["rewards"][0]["args"] == config.rewards[0].args
    assert load(base=saved(config)) == config


def test_a_config_error_does_not_quote_a_variable(load, monkeypatch):
    monkeypatch.setenv("ANYTHING", "s3cret")
    with pytest.raises(ConfigError, match=r"train\.lr: .*\$\{env:ANYTHING\}") as refusal:
        load("train: {lr: '${env:ANYTHING}'}")
    assert "s3cret" not in str(refusal.value)
