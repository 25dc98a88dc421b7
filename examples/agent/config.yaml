# Needs the openai package.
output_dir: runs/agent
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
data:
  train: examples/sums/train.jsonl
  prompt_template: ""  # the agent writes its own messages
rollout:
  agent: examples/agent/agent.py:solve
  max_turns: 2
  max_new_tokens: 16
train:
  steps: 20
  lr: 2e-5
