# Only the server knows the prices, and it keeps a basket for each episode. This runs on CPUs, and needs the extra `mcp`.
# Each prompt starts with three worked examples, since a model this small was never taught to call tools.
# It often goes on buying, and is rewarded when it buys the item once and then reports the total.
output_dir: runs/mcp
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
data:
  train: examples/mcp/train.jsonl
  eval: examples/mcp/test.jsonl
rewards: [gsm8k]
rollout:
  mcp_servers:
    shop:
      command: python
      args: [examples/mcp/shop.py]
      max_sessions: 16
  max_turns: 3
  max_new_tokens: 40
  temperature: 0.6
  generations_per_prompt: 4
train:
  steps: 20
  prompts_per_step: 4
  lr: 1e-5
