# Supervised fine-tuning on a laptop's CPUs: the reply to each sum is its answer alone.
output_dir: runs/sft
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
data:
  train: examples/sums/train.jsonl
  eval: examples/sums/test.jsonl
  prompt_template: "What is {a} + {b}?"
  completion_column: answer
algorithm: {name: sft}
train: {passes: 1, prompts_per_step: 8, lr: 5e-5}
