"""Trains TRL's GRPOTrainer on what a Baton config describes. versus_trl.py runs it: trl_side.py CONFIG MODE PARTS

It writes `metrics.jsonl` with Baton's names. MODE is how TRL generates, and PARTS its micro-batches per step.
"""

import json
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

config, mode, parts = json.loads(Path(sys.argv[1]).read_text()), sys.argv[2], int(sys.argv[3])
folder, name, group = Path(config["output_dir"]), config["model"]["name"], config["rollout"]["generations_per_prompt"]
on_gpu = config["cluster"]["device"] == "cuda"
MODES = {
    "generate": {},
    "continuous": {
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {} if on_gpu else {"num_blocks": 128, "max_batch_tokens": 512},
    },
    "vllm": {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 4096},
}

tokenizer = transformers.AutoTokenizer.from_pretrained(name)
file, _, function = config["rewards"][0].rpartition(":")
score = runpy.run_path(file)[function]
last: dict[str, float] = {}


def reward(completions: list[Any], completion_ids: list[list[int]], answer: list[Any], **_: Any) -> list[float]:
    endings = ["stop" if ids[-1] == tokenizer.eos_token_id else "length" for ids in completion_ids]
    texts = [completion[0]["content"] for completion in completions]
    scores = [score() if function == "noise" else score(*given) for given in zip(texts, answer, endings)]
    last["reward/mean"] = sum(scores) / len(scores)
    last["tokens/sampled"] = sum(map(len, completion_ids)) - last.pop("tokens/given", 0)
    last["generated"] = time.perf_counter()
    return scores


def play_turns(prompts: list[Any], trainer: Any) -> dict[str, Any]:
    """Generates as TRL's own tool loop does. That loop needs parsable calls, which a small model seldom makes."""
    tool = runpy.run_path(file)["Search"]()
    prompt_ids, _, _ = trainer._tokenize_prompts(prompts)
    completions: list[list[int]] = [[] for _ in prompts]
    masks: list[list[int]] = [[] for _ in prompts]
    for turns_left in reversed(range(config["rollout"]["max_turns"])):
        contexts = [prompt + completion for prompt, completion in zip(prompt_ids, completions)]
        replies, _, _ = trainer._generate_single_turn(contexts, None, {}, 1)
        for completion, mask, reply in zip(completions, masks, replies):
            ending = "" if reply[-1] == tokenizer.eos_token_id else "<|im_end|>"
            text = f"{ending}\n<|im_start|>user\n{tool.step(tokenizer.decode(reply))[0]}<|im_end|>\n"
            result = tokenizer.encode(text + "<|im_start|>assistant\n") if turns_left else []
            completion += reply + result
            mask += [1] * len(reply) + [0] * len(result)
    last["tokens/given"] = sum(mask.count(0) for mask in masks)
    return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": None, "env_mask": masks}


class Clock(transformers.TrainerCallback):
    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        if on_gpu:
            torch.cuda.synchronize()
        generating, whole = last.pop("generated") - self.started, time.perf_counter() - self.started
        with (folder / "metrics.jsonl").open("a") as metrics:
            print(json.dumps(last | {"time/step": whole, "time/wait_for_rollouts": generating}), file=metrics)
        print(f"step {state.global_step}/{state.max_steps} | reward {last['reward/mean']:.3f} |", flush=True)


settings = trl.GRPOConfig(
    output_dir=str(folder),
    seed=config["seed"],
    max_steps=config["train"]["steps"],
    per_device_train_batch_size=config["train"]["prompts_per_step"] * group // parts,
    gradient_accumulation_steps=parts,
    num_generations=group,
    max_completion_length=config["rollout"]["max_new_tokens"],
    shuffle_dataset=config["data"]["shuffle"],
    learning_rate=config["train"]["lr"],
    lr_scheduler_type="constant",
    model_init_kwargs={"dtype": torch.float32},  # master weights, as Baton has
    bf16=config["model"]["dtype"] == "bfloat16",
    gradient_checkpointing=False,
    use_cpu=not on_gpu,
    save_strategy="no",
    logging_strategy="no",
    report_to="none",
    disable_tqdm=True,
    **MODES[mode],
)
rows = [json.loads(line) for line in Path(config["data"]["train"]).read_text().splitlines()]
rollout = play_turns if "environment" in config["rollout"] else None
data = datasets.Dataset.from_list(rows)
trl.GRPOTrainer(name, reward, settings, train_dataset=data, callbacks=[Clock()], rollout_func=rollout).train()
