# Grade-school maths on one 80 GB GPU, or two smaller ones. The model is openly licensed and small enough for full
# fine-tuning, and it solves enough of these problems, but not all, for most groups to have both outcomes.
output_dir: runs/gsm8k
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
  max_context: 1024
data:
  train: openai/gsm8k
  eval: openai/gsm8k
  subset: main
  prompt_template: "{question}\n\nReason step by step, and end with the final number."
rewards:
  - fn: gsm8k
rollout:
  generations_per_prompt: 8
  max_new_tokens: 512
train:
  steps: 232  # two passes over the 7,473 problems
  prompts_per_step: 64
  lr: 1e-6
  warmup_steps: 10
eval:
  every: 25
  temperature: 0
