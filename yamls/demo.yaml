# One-digit sums on a laptop's CPUs. The held-out rows are eight pairs of numbers, in both orders.
output_dir: runs/demo
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
data:
  train: examples/sums/train.jsonl
  eval: examples/sums/test.jsonl
  prompt_template: "What is {a} + {b}?"
rewards:
  - fn: examples/sums/reward.py:right_and_done
rollout:
  engine: torch
  generations_per_prompt: 8
  max_new_tokens: 16
train:
  steps: 12
  prompts_per_step: 4
  lr: 2e-5
eval:
  generations: 4
