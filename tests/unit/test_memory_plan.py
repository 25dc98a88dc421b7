"""The memory plan, for published models on imagined clusters. No weights are needed, and no network."""

import json
import re

import pytest
import tiny
import transformers
from harness import ROOT

from baton.commands import check as check_command
from baton.config.load import load_config
from baton.controller.cluster import placement
from baton.controller.cluster.memory.hardware import Hardware, described
from baton.controller.cluster.memory.lengths import Lengths
from baton.controller.cluster.memory.planning import CACHE, MICROBATCH, SHARE
from baton.controller.cluster.placement import on_enough_nodes
from baton.controller.preflight.memory_checks import with_memory_plan
from baton.errors import ConfigError

GIB = 2**30
H100 = described("80GB")
SEVEN_B = "Qwen/Qwen2.5-7B-Instruct"
_KEYS = [
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
]
PUBLISHED = {  # the family, those sizes, anything else, and the parameters in millions
    "Qwen/Qwen2.5-1.5B-Instruct": ("qwen2", (1536, 8960, 28, 12, 2, 151936), {"tie_word_embeddings": True}, 1544),
    SEVEN_B: ("qwen2", (3584, 18944, 28, 28, 4, 152064), {}, 7616),
    "Qwen/Qwen3-32B": ("qwen3", (5120, 25600, 64, 64, 8, 151936), {"head_dim": 128}, 32762),
}
GPU_CONFIGS = [path.name for path in sorted(ROOT.glob("yamls/*.yaml")) if "laptop's CPUs" not in path.read_text()]
CHECKPOINTING, OFFLOAD = "train.activation_checkpointing", "train.offload"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each has a published model's config, and a small tokenizer."""
    found = {}
    for name, (family, sizes, others, _) in PUBLISHED.items():
        found[name] = tmp_path_factory.mktemp("published")
        settings = dict(zip(_KEYS, sizes)) | others | {"max_position_embeddings": 32768}
        transformers.AutoConfig.for_model(family, **settings).save_pretrained(found[name])
        tiny.tokenizer().save_pretrained(found[name])
    return found


@pytest.fixture
def plan(folders):
    """plan(*overrides) is that of the 7B model on four GPUs for each side, with sequences of `tokens`."""

    def make(*overrides, tokens=17000, hardware=H100, lengths=None, refuses=True, nodes=None):
        base = [f"model.name={folders[SEVEN_B]}", "model.max_context=null", "algorithm.max_staleness=0"]
        base += ["rollout.engine=vllm", "rollout.replicas=4", "train.replicas=4"]
        config = load_config(ROOT / "yamls/gsm8k-16gpu.yaml", [*base, *overrides])
        lengths = (lengths or Lengths(tokens, tokens, tokens)).at_most(config.model.max_context or 32768)
        placed = placement.plan(config, nodes) if nodes else on_enough_nodes(config)
        return with_memory_plan(config, placed, lengths, hardware, refuses).memory

    return make


def size_after(words, memory):
    return float(re.search(rf"{words} ([\d.]+) GiB", "\n".join(memory.lines))[1]) * GIB


def fixes_in(error):
    return [line.partition("#")[0].split() for line in str(error.value).splitlines() if line.startswith("  ")]


ONE_GPU = "train.replicas=1", "rollout.replicas=1", "cluster.colocate=true"


@pytest.mark.parametrize("name", GPU_CONFIGS)
@pytest.mark.parametrize("engine", ["vllm", "torch"])
def test_every_shipped_gpu_config_fits_an_80_gb_card_with_a_tenth_spare(folders, name, engine):
    config = load_config(ROOT / "yamls" / name)
    published = config.model.name
    config.model.name = str(folders[published])
    config.rollout.engine = engine if config.rollout.engine == "auto" else config.rollout.engine
    config.cluster.colocate = config.train.replicas == 1  # gsm8k.yaml is for one GPU
    context = config.model.max_context
    memory = with_memory_plan(config, on_enough_nodes(config), Lengths(context, context, context), H100, True).memory
    text = "\n".join(memory.lines)
    assert f"{PUBLISHED[published][-1]:,}M parameters" in text and "Warning" not in text
    assert size_after("a peak of", memory) <= 0.9 * 80e9
    assert memory.settings.get(SHARE, 0) <= 0.9
    assert memory.settings[MICROBATCH] >= 2048 and not memory.settings[OFFLOAD]


def test_a_7b_model_with_long_answers_fits_eight_gpus_split_or_shared_and_one_by_offloading(plan):
    split = plan()
    shared = plan("train.replicas=8", "rollout.replicas=8", "cluster.colocate=true")
    single = plan(*ONE_GPU)
    for memory, offloads in ((split, False), (shared, False), (single, True)):
        assert (memory.settings[CHECKPOINTING], memory.settings[OFFLOAD]) == (True, offloads)
        assert size_after("a peak of", memory) <= 0.9 * 80e9
        assert 0.75 <= memory.settings[SHARE] <= 0.9
        assert memory.settings["model.max_context"] == 17000
    assert shared.settings[SHARE] < split.settings[SHARE]
    assert 16 * 7616e6 < size_after("keeps", single) < 24 * 7616e6  # pinning at most doubles weights and gradients
    # 28 layers x 4 heads x 128 values x 2 bytes, for keys and for values.
    sequences = int(size_after("weights and", split) / (17000 * 28 * 4 * 128 * 2 * 2))
    assert f"holds {sequences} sequences of 17,000 tokens" in split.lines[2]


def test_short_sequences_need_no_checkpointing_and_smaller_cards_get_smaller_passes(plan):
    large, small = (plan("train.replicas=16", tokens=1024, hardware=described(size)) for size in ("80GB", "40GB"))
    assert not large.settings[CHECKPOINTING] and not small.settings[CHECKPOINTING]
    assert small.settings[MICROBATCH] < large.settings[MICROBATCH]


def test_what_the_user_set_stays_and_their_config_is_not_changed(plan, load):
    given = f"{MICROBATCH}=512", f"{CHECKPOINTING}=true", f"{SHARE}=0.5", "model.max_context=4096"
    assert plan(*given).settings == {OFFLOAD: False}
    config = load("rollout: {engine: vllm, engine_args: {enforce_eager: true}}")
    memory = plan()
    for_actors = memory.apply(config)
    assert for_actors.rollout.engine_args == {"enforce_eager": True, "gpu_memory_utilization": memory.settings[SHARE]}
    assert (for_actors.train.activation_checkpointing, for_actors.model.max_context) == (True, 17000)
    assert config == load("rollout: {engine: vllm, engine_args: {enforce_eager: true}}")


@pytest.mark.parametrize(
    ("overrides", "hardware", "cause", "fix"),
    [
        ((*ONE_GPU, f"{OFFLOAD}=false"), H100, "Training on a sequence of 17,000", f"{OFFLOAD}=null"),
        ((f"{CHECKPOINTING}=false",), H100, "Training on a sequence", "train.context_parallel=2"),
        ((f"{MICROBATCH}=1000000",), H100, "Training on a micro-batch", f"{MICROBATCH}=null"),
        ((f"{SHARE}=0.99",), H100, "leave vLLM", f"{SHARE}=null"),
        ((f"{SHARE}=0.2",), H100, "vLLM needs", "rollout.tensor_parallel=2"),
        (("rollout.engine=torch", f"{CACHE}=70"), H100, "The built-in engine needs", f"{CACHE}=null"),
        (ONE_GPU, Hardware(H100.card, host=64 * GIB), "in the memory of a node that has 64.0 GiB", "lora.rank=32"),
        (("train.backend=composer", "train.composer.fsdp=null"), H100, "Training on", "train.composer.fsdp={}"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_and_each_fix_that_is_named_fits(plan, overrides, hardware, cause, fix):
    with pytest.raises(ConfigError, match=cause) as error:
        plan(*overrides, hardware=hardware)
    assert [fix] in fixes_in(error)
    for changes in fixes_in(error):
        plan(*overrides, *changes, hardware=hardware)
    warned = plan(*overrides, hardware=hardware, refuses=False)
    assert any(line.startswith("Warning: the run is unlikely to fit") for line in warned.lines)


def test_a_card_that_its_overheads_alone_fill_leaves_the_engine_nothing(plan):
    with pytest.raises(ConfigError, match=r"its cache, and has 0\.0 GiB"):
        plan(*ONE_GPU, "rollout.engine=torch", hardware=described("2GB"))


def test_the_host_holds_the_weights_of_each_sleeping_vllm_that_no_update_restores(plan):
    shared = ("cluster.colocate=true", "rollout.replicas=8", "train.replicas=8")

    def beyond_the_trainers(*overrides):
        kept = [plan(*shared, *overrides, f"rollout.engine={engine}") for engine in ("vllm", "torch")]
        return size_after("Each node keeps", kept[0]) - size_after("Each node keeps", kept[1])

    assert beyond_the_trainers() == 0
    assert beyond_the_trainers("lora.rank=8") == pytest.approx(8 * 7616e6 * 2, rel=0.01)


def test_others_on_a_card_take_from_its_room(plan, folders):
    alone = plan(*ONE_GPU, "lora.rank=16")
    judged = plan(*ONE_GPU, "lora.rank=16", f"rewards=[{{fn: reward_model, args: {{model: {folders[SEVEN_B]}}}}}]")
    assert (alone.settings[SHARE] - judged.settings[SHARE]) * 80e9 > 2 * 7e9

    built_in = *ONE_GPU, "lora.rank=16", "rollout.engine=torch", f"{MICROBATCH}=4096"
    in_turn = plan(*built_in)
    one_gpu = [placement.Node("only", "host", cpus=8, gpus=1)]
    at_once = plan(*built_in, "cluster.colocate=false", "algorithm.max_staleness=1", nodes=one_gpu)
    assert at_once.settings[CACHE] < in_turn.settings[CACHE] / 2
    assert size_after("a peak of", at_once) > size_after("a peak of", in_turn) + 2 * at_once.settings[CACHE] * GIB


def test_a_context_that_only_might_be_filled_is_cut_to_the_cache_and_causes_no_offloading(plan):
    open_ended = Lengths(sampled=32768, trained=32768, likely=2048)
    memory = plan(f"{SHARE}=0.245", lengths=open_ended)
    assert 2048 < memory.settings["model.max_context"] < 32768
    assert any("cannot hold a sequence of 32,768 tokens" in line for line in memory.lines)
    memory = plan("train.replicas=8", hardware=described("36GB"), lengths=open_ended)
    assert (memory.settings[CHECKPOINTING], memory.settings[OFFLOAD]) == (True, False)
    assert "sequences may reach 32,768 tokens" in memory.lines[-1]


def test_the_engine_is_sized_for_the_longest_prompt_in_tokens_unless_something_can_add_to_it(check, tmp_path):
    """The longest text has few tokens, so judging by it would leave the held-out prompt no room."""
    prompts = ["What is the number" * 60, "\N{SNOWMAN}" * 300]
    (tmp_path / "eval.jsonl").write_text("".join(json.dumps({"prompt": text, "answer": 1}) + "\n" for text in prompts))
    _, checked, _ = check(data={"eval": str(tmp_path / "eval.jsonl")})
    fewer, more = (len(checked.chat.encode(text)) for text in prompts)
    assert 2 * fewer < more < checked.lengths.sampled - 12 < 2 * more

    served = check(rollout={"http": True})[1].lengths
    assert served.sampled == 4096 and served.trained < 64
    turns = check(rollout={"max_turns": 3})[1].lengths
    assert (turns.sampled, turns.trained, turns.likely) == (4096, 4096, turns.row + 5 * 12)


def test_check_plans_for_described_cards_with_no_cluster_or_weights(folders, capsys):
    config = load_config(ROOT / "yamls/demo.yaml", [f"model.name={folders[SEVEN_B]}", "model.dtype=auto"])
    config.rollout.engine = "auto"
    config.train.replicas = 16
    check_command.run(config, connect=None, device_memory="80GB")
    output = capsys.readouterr().out
    assert "Engine: vllm." in output and "node 2: rollout 0 (1 GPU)" in output
    assert re.search(r"Memory, on GPUs of 74.5 GiB:\n  Planned: .*model.max_context=256 ", output)
    for options, message in [
        ({"device_memory": "8GB"}, "does not fit"),
        ({"device_memory": "80"}, "such as 80GB"),
        ({"device_memory": "0GB"}, "such as 80GB"),
        ({"device_memory": "80GB", "smoke": True}, "Give only one"),
    ]:
        with pytest.raises(ConfigError, match=message):
            check_command.run(config, connect=None, **options)
