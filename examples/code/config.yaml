# Small Python functions, scored by unit tests in a sandbox. This runs on CPUs, and needs bubblewrap.
output_dir: runs/code
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_context: 256
data:
  train: examples/code/train.jsonl
  eval: examples/code/test.jsonl
rewards:
  - {fn: code, args: {scoring: fraction, timeout: 3}}
rollout:
  generations_per_prompt: 4
  max_new_tokens: 64
  temperature: 0.8
train:
  steps: 20
  prompts_per_step: 4
  lr: 1e-5
eval:
  temperature: 0
