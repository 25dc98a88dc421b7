# mcli run -f yamls/jobs/mosaicml.yaml
# First: mcli create secret env RAY_AUTH_TOKEN=$(openssl rand -hex 32)
# The job also needs your secrets for S3 and for Databricks.
name: baton-gsm8k
image: mosaicml/pytorch:latest
compute:
  gpus: 16
integrations:
  - integration_type: git_repo
    git_repo: your-org/baton
    path: /workspace/baton
command: |
  set -e
  cd /workspace/baton
  pip install ".[vllm]" s3fs
  python train.py yamls/gsm8k-16gpu.yaml
parameters:  # laid over the config file
  checkpoint:  # the nodes' own disks go with the job
    dir: s3://your-bucket/baton/gsm8k/checkpoints
    export_dir: s3://your-bucket/baton/gsm8k
  mlflow: {tracking_uri: databricks, experiment: /Users/you@example.com/baton}
