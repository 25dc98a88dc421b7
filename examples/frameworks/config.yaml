# One task, played by an agent from each of five frameworks. It needs that framework, a model that calls tools, and a GPU.
# Choose another with, for example: rollout.agent=examples/frameworks/with_langchain.py:solve
output_dir: runs/frameworks
model:
  name: Qwen/Qwen3-0.6B
  max_context: 4096
data:
  train: examples/calculator/train.jsonl
  chat_template_kwargs: {enable_thinking: false}
rewards: [unfinished]  # an agent that is stopped at a limit returns no score of its own
rollout:
  agent: examples/frameworks/with_agents_sdk.py:solve
  max_turns: 4
  max_new_tokens: 128
  error_reward: -1  # some frameworks raise when the model calls a tool that does not exist
train:
  steps: 50
  prompts_per_step: 8
  lr: 2e-6
