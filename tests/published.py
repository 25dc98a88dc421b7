"""Changes a tiny model's folder to be as publishers' are: quantised, in shards, or with tensors of no use."""

import json
from pathlib import Path

import safetensors.torch
import torch

_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def tensors_in(folder):
    files = Path(folder).glob("model*.safetensors")
    return {name: tensor for file in files for name, tensor in safetensors.torch.load(file.read_bytes()).items()}


def settings_in(folder):
    return json.loads(Path(folder, "config.json").read_text())


def rewrite(folder, tensors, **settings):
    """Saves `tensors` in two shards, which part a tensor from its scales, and adds `settings` to the config."""
    folder = Path(folder)
    (folder / "model.safetensors").unlink(missing_ok=True)
    index = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(index.values()):
        shard = {name: tensors[name].contiguous() for name in tensors if index[name] == file}
        safetensors.torch.save_file(shard, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    (folder / "config.json").write_text(json.dumps(settings_in(folder) | settings))


def to_mxfp4(folder):
    """Quantises gpt-oss's experts. Returns every tensor's value afterwards."""
    values, stored = tensors_in(folder), {}
    for name, tensor in values.items():
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            stored[name] = tensor
            continue
        groups = tensor.float().mT.unflatten(-1, (-1, 32))
        exponents = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil()
        codes = (groups[..., None] / 2 ** exponents[..., None] - _FP4).abs().argmin(-1)
        stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        stored[f"{name}_scales"] = (exponents[..., 0] + 127).to(torch.uint8)
        values[name] = (_FP4[codes] * 2**exponents).flatten(-2).mT.bfloat16()
    rewrite(folder, stored, quantization_config={"quant_method": "mxfp4"})
    return values


def to_fp8(folder, block=None):
    """Quantises the projections, with a scale for each square `block` or for each matrix. Returns as `to_mxfp4`."""
    values, stored = tensors_in(folder), {}
    for name, tensor in values.items():
        if not name.endswith("_proj.weight") or "vision" in name:
            stored[name] = tensor
            continue
        size = block or max(tensor.shape)
        rows, columns = (torch.arange(length) // size for length in tensor.shape)
        scales = torch.nn.functional.max_pool2d(tensor.float().abs()[None], size, ceil_mode=True)[0] / 448
        stored[name] = (tensor / scales[rows][:, columns]).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales if block else scales[0, 0]
        if not block:
            stored[name.replace(".weight", ".activation_scale")] = torch.ones(())
        values[name] = (stored[name].float() * scales[rows][:, columns]).bfloat16()
    rewrite(folder, stored, quantization_config={"quant_method": "fp8", "weight_block_size": block and [block, block]})
    return values
