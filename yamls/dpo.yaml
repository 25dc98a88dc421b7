# DPO on a laptop's CPUs: short answers are preferred to explanations. recipes/dpo.py is the step.
output_dir: runs/dpo
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
data: {train: examples/sums/preferences.jsonl}
rollout: {replicas: 0}
algorithm: {normalizer: sums}
train: {step: recipes/dpo.py:step, passes: 1, lr: 5e-6}
