"""What this machine can do at best, and how near each phase of a step comes."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

from workloads import MODELS


class Limits:
    def __init__(self, device: str, dtype: str) -> None:
        found = subprocess.check_output([sys.executable, __file__, device, dtype])  # so this process holds no device
        self.flops, self.bandwidth, self.parameters, self.head = map(float, found.split())
        self.bytes = self.parameters * (4 if dtype == "float32" else 2)

    def __str__(self) -> str:
        return f"Limits: {self.flops / 1e9:.0f} GFLOPS in matrix products, {self.bandwidth / 1e9:.0f} GB/s of reading"

    def shares(self, steps: list[dict[str, Any]], new_tokens: int) -> str:
        """Each phase's least possible time, as a share of the time that it took."""

        def of(step: dict[str, Any]) -> dict[str, float]:
            def total(suffix: str) -> float:
                return sum(value for name, value in step.items() if name.endswith(suffix))

            body, sampled, packed = self.parameters - self.head, step["tokens/sampled"], step["tokens/packed"]
            decoding = max(2 * self.parameters * sampled / self.flops, new_tokens * self.bytes / self.bandwidth)
            generating = decoding + 2 * body * total("engine/prefilled_tokens") / self.flops
            training = 6 * (body * packed + self.head * min(sampled, packed)) / self.flops
            return {
                "generation at the limit": generating / total("engine/busy"),
                "training at the limit": training / step["time/train"],
                "weight sync at the limit": 2 * self.bytes / self.bandwidth / step["time/weight_sync"],
                "of a step in weight sync": step["time/weight_sync"] / step["time/step"],
                "of a step outside the engine and the learner": (
                    1 - (total("engine/busy") + step["time/learner"]) / step["time/step"]
                ),
            }

        found = [of(step) for step in steps]
        return "; ".join(f"{statistics.median(one[name] for one in found):.0%} {name}" for name in found[0])


def _measure(device: str, dtype: str) -> tuple[float, float, int, int]:
    import torch
    import transformers

    from baton.models.cpu_linear import use_fast_linear

    def best(work: Callable[[], Any]) -> float:
        times = []
        for _ in range(20):
            started = time.perf_counter()
            work().flatten()[0].item()
            times.append(time.perf_counter() - started)
        return min(times)

    config = transformers.AutoConfig.from_pretrained(MODELS[device])
    with torch.device("meta"):
        parameters = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    with torch.device(device), torch.no_grad():
        layer = torch.nn.Linear(config.hidden_size, config.intermediate_size, bias=False, dtype=getattr(torch, dtype))
        rows = torch.randn(65536 if device == "cuda" else 2048, config.hidden_size, dtype=layer.weight.dtype)
        plain = best(lambda: layer(rows))
        use_fast_linear(layer)
        flops = 2 * len(rows) * layer.weight.numel() / min(plain, best(lambda: layer(rows)))
        large = torch.ones(2**28)
        return flops, large.nbytes / best(large.sum), parameters, config.vocab_size * config.hidden_size


if __name__ == "__main__":
    print(*_measure(*sys.argv[1:]))
