# Two nodes of eight 80 GB GPUs: one trains while the other generates.
output_dir: runs/gsm8k-16gpu
model:
  name: Qwen/Qwen2.5-7B-Instruct
  max_context: 2048
data:
  train: openai/gsm8k
  eval: openai/gsm8k
  subset: main
  prompt_template: "{question}\n\nReason step by step, and end with the final number."
rewards: [gsm8k]
rollout: {replicas: 8, max_new_tokens: 1024}
train: {replicas: 8, steps: 120, prompts_per_step: 128, lr: 1e-6, warmup_steps: 10}
algorithm: {max_staleness: 1}
eval: {every: 20, temperature: 0}
checkpoint: {every: 20}  # on several nodes, also set checkpoint.dir to storage that they share
