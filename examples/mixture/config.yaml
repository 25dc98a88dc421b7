# Two tasks at once, on CPUs. No held-out pair of numbers or words is in the training rows, in either order.
output_dir: runs/mixture
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
tasks:
  sums:
    data:
      train: examples/mixture/sums-train.jsonl
      eval: examples/mixture/sums-test.jsonl
      prompt_template: "What is {a} + {b}?"
    rewards: [examples/mixture/rewards.py:ends_on_number]
    rollout: {max_new_tokens: 16}
  opposites:
    data:
      train: examples/mixture/opposites-train.jsonl
      eval: examples/mixture/opposites-test.jsonl
      prompt_template: "What is the opposite of {word}?"
    rewards: [examples/mixture/rewards.py:ends_on_word]
    rollout: {max_new_tokens: 12}
rollout:
  engine: torch
  generations_per_prompt: 8
train:
  steps: 12
  prompts_per_step: 6
  lr: 2e-5
eval:
  generations: 2
