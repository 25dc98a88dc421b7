# Eight nodes of eight 80 GB GPUs: four train, and four hold eight replicas of four GPUs each.
output_dir: runs/gsm8k-64gpu
model:
  name: Qwen/Qwen3-32B
  max_context: 8192
data:
  train: openai/gsm8k
  eval: openai/gsm8k
  subset: main
  prompt_column: question
rewards: [gsm8k]
rollout: {engine: vllm, replicas: 8, tensor_parallel: 4, max_new_tokens: 4096}
train:
  replicas: 32
  steps: 60
  prompts_per_step: 256
  lr: 1e-6
  warmup_steps: 5
algorithm: {max_staleness: 2}
eval: {every: 20}
checkpoint: {every: 10}  # on several nodes, also set checkpoint.dir to storage that they share
