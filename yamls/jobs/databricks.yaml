# databricks air run --file yamls/jobs/databricks.yaml
# First put the output of `openssl rand -hex 32` in the secret below, and fill in your Volume.
experiment_name: baton-gsm8k
compute: {accelerator_type: GPU_8xH100, num_accelerators: 16}
environment: {version: "5", dependencies: []}  # older CLIs refuse a version alone
code_source: {type: snapshot, snapshot: {root_path: ../..}}
secrets:
  RAY_AUTH_TOKEN: baton/ray_auth_token
max_retries: 3  # each retry resumes from the last checkpoint
command: |-
  set -e
  cd "$CODE_SOURCE_PATH"
  pip install ".[vllm]"
  python train.py yamls/gsm8k-16gpu.yaml
parameters:  # laid over the config file
  output_dir: /Volumes/your_catalog/your_schema/baton/gsm8k
  mlflow: {tracking_uri: databricks}
