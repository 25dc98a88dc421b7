# A game of up to three turns, which SmolLM2 learns on a laptop's CPUs.
output_dir: runs/running-total
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
data:
  train: examples/running_total/train.jsonl
  eval: examples/running_total/test.jsonl
  prompt_template: ""  # the environment writes the first message
rollout:
  environment: examples/running_total/game.py:RunningTotal
  max_turns: 3
  max_new_tokens: 12
train:
  steps: 14
  lr: 2e-5
eval:
  generations: 4
