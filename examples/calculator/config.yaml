# Products too large to work out unaided. This needs a model that was taught to call tools, and a GPU.
output_dir: runs/calculator
model:
  name: Qwen/Qwen3-0.6B
  max_context: 2048
data:
  train: examples/calculator/train.jsonl
  chat_template_kwargs: {enable_thinking: false}
rewards: [gsm8k]
rollout:
  tools: [examples/calculator/tools.py:calculate]
  max_turns: 3
  max_new_tokens: 128
train:
  steps: 50
  prompts_per_step: 8
  lr: 2e-6
