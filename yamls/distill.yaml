# On-policy distillation on a laptop's CPUs: the 135M model learns to answer sums as the 360M one does.
output_dir: runs/distill
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
teacher: {name: HuggingFaceTB/SmolLM2-360M-Instruct}
data:
  train: examples/sums/train.jsonl
  eval: examples/sums/test.jsonl
  prompt_template: "What is {a} + {b}?"
rollout: {engine: torch, generations_per_prompt: 4, max_new_tokens: 16}
algorithm: {name: distill}
train: {steps: 12, prompts_per_step: 8, lr: 2e-5}
eval: {generations: 4}
