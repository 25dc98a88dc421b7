"""The cards and hosts that a plan is for: those of the cluster's nodes, or those that the user describes."""

from __future__ import annotations

import ctypes
import math
import re
from dataclasses import dataclass

from baton.errors import ConfigError

_UNITS = {"gb": 10**9, "gib": 2**30}
_COMPUTE_CAPABILITY_MAJOR = 75  # of the CUDA driver's CUdevice_attribute


@dataclass(frozen=True)
class Hardware:
    """In bytes. Where cards or hosts differ, this is the smallest."""

    card: int
    has_bfloat16: bool = True
    host: float = math.inf


def described(size: str) -> Hardware:
    """A card that is sold as 80 GB offers a little under 80 GiB, so GB are taken as decimal, which errs low."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(gb|gib)", size.strip().lower())
    if not found or not float(found[1]):
        raise ConfigError(f"--device-memory: expected one GPU's memory, such as 80GB or 79.2GiB, not '{size}'.")
    return Hardware(int(float(found[1]) * _UNITS[found[2]]))


def visible_cards() -> list[Hardware]:
    """This process's GPUs or MIG slices. The driver is asked directly, which takes no CUDA context and no torch."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, device, major, size = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):  # each call returns 0 if it succeeds
        return []
    cards = []
    for index in range(count.value):
        failed = (
            driver.cuDeviceGet(ctypes.byref(device), index)
            or driver.cuDeviceTotalMem_v2(ctypes.byref(size), device)
            or driver.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, device)
        )
        if not failed:
            cards.append(Hardware(size.value, has_bfloat16=major.value >= 8))
    return cards
