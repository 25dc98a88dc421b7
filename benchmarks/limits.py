"""What this machine can do at best, and how near each phase of a step comes."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

from workloads import MODELS


class Limits:
    """The best that any `measure` has found. A shared machine has slow minutes, which would flatter the shares."""

    def __init__(self, device: str, dtype: str) -> None:
        self._command = [sys.executable, __file__, device, dtype]  # so that this process holds no device
        self._value_bytes = 4 if dtype == "float32" else 2
        self.flops = self.bandwidth = 0.0

    def measure(self) -> None:
        flops, bandwidth, self.parameters, self.head = map(float, subprocess.check_output(self._command).split())
        self.flops, self.bandwidth = max(self.flops, flops), max(self.bandwidth, bandwidth)
        self.bytes = self.parameters * self._value_bytes

    def __str__(self) -> str:
        return f"Limits: {self.flops / 1e9:.0f} GFLOPS in matrix products, {self.bandwidth / 1e9:.0f} GB/s of reading"

    def floor(self, step: dict[str, Any]) -> float:
        """The seconds that a step's matrix products must take, with each distinct token computed once on each side."""
        return (self._generating_flop(step) + self._training_flop(step)) / self.flops

    def _generating_flop(self, step: dict[str, Any]) -> float:
        prefilled = _total(step, "engine/prefilled_tokens")
        return 2 * (self.parameters * step["tokens/sampled"] + (self.parameters - self.head) * prefilled)

    def _training_flop(self, step: dict[str, Any]) -> float:
        packed = step["tokens/packed"]
        return 6 * ((self.parameters - self.head) * packed + self.head * min(step["tokens/sampled"], packed))

    def shares(self, steps: list[dict[str, Any]], passes: int) -> str:
        """Each phase's least possible time, as a share of the time that it took."""

        def of(step: dict[str, Any]) -> dict[str, float]:
            busy = _total(step, "engine/busy")
            generating = max(self._generating_flop(step) / self.flops, passes * self.bytes / self.bandwidth)
            return {
                "the step at the floor": self.floor(step) / step["time/step"],
                "generation at the limit": generating / busy,
                "training at the limit": self._training_flop(step) / self.flops / step["time/train"],
                "weight sync at the limit": 2 * self.bytes / self.bandwidth / step["time/weight_sync"],
                "of a step in weight sync": step["time/weight_sync"] / step["time/step"],
                "of a step outside the engine and the learner": 1 - (busy + step["time/learner"]) / step["time/step"],
            }

        found = [of(step) for step in steps]
        return "; ".join(f"{statistics.median(one[name] for one in found):.1%} {name}" for name in found[0])


def _total(step: dict[str, Any], suffix: str) -> float:
    return sum(value for name, value in step.items() if name.endswith(suffix))


def _measure(device: str, dtype: str) -> tuple[float, float, int, int]:
    import torch
    import transformers

    from baton.models.cpu_linear import use_fast_linear

    def best(work: Callable[[], Any]) -> float:
        times = []
        for _ in range(60):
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
