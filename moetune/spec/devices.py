"""GPU models, and a catalogue of their datasheet figures, so that defaults need no GPU."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from moetune.errors import NoGpuError


@lru_cache(maxsize=1024)
def device_id(name: str) -> str:
    """The spelling under which device names match: no case, spaces or underscores."""
    return re.sub(r"[\s_]+", "", name).casefold()


@dataclass(frozen=True, slots=True)
class Device:
    """A GPU model: its limits, and the peak rates from which floors are computed."""

    name: str
    arch: str  # "sm_90", "gfx942"
    sm_count: int
    smem_bytes: int  # the most that one block may use
    l2_bytes: int
    tflops: float | None = None  # dense 16-bit datasheet peak, if known
    bandwidth_gbs: float | None = None  # datasheet peak, if known

    @property
    def capability(self) -> int:
        """The CUDA compute capability times ten; 0 on other vendors' devices."""
        return int(self.arch[3:]) if self.arch.startswith("sm_") else 0

    @property
    def warp_size(self) -> int:
        return 64 if self.arch.startswith("gfx9") else 32


_KIB = 1024
_MIB = 1024 * 1024

CATALOGUE = (
    Device("NVIDIA A100-SXM4-40GB", "sm_80", 108, 163 * _KIB, 40 * _MIB, 312, 1555),
    Device("NVIDIA A100-SXM4-80GB", "sm_80", 108, 163 * _KIB, 40 * _MIB, 312, 2039),
    Device("NVIDIA A100 80GB PCIe", "sm_80", 108, 163 * _KIB, 40 * _MIB, 312, 1935),
    Device("NVIDIA L40S", "sm_89", 142, 99 * _KIB, 96 * _MIB, 362, 864),
    Device("NVIDIA GeForce RTX 4090", "sm_89", 128, 99 * _KIB, 72 * _MIB, 165, 1008),
    Device("NVIDIA H100 80GB HBM3", "sm_90", 132, 227 * _KIB, 50 * _MIB, 989, 3352),
    Device("NVIDIA H100 PCIe", "sm_90", 114, 227 * _KIB, 50 * _MIB, 756, 2039),
    Device("NVIDIA H100 NVL", "sm_90", 132, 227 * _KIB, 60 * _MIB, 835, 3938),
    Device("NVIDIA H800", "sm_90", 132, 227 * _KIB, 50 * _MIB, 989, 3352),
    Device("NVIDIA H20", "sm_90", 78, 227 * _KIB, 60 * _MIB, 148, 4023),
    Device("NVIDIA H200", "sm_90", 132, 227 * _KIB, 60 * _MIB, 989, 4814),
    Device("NVIDIA H200 NVL", "sm_90", 132, 227 * _KIB, 60 * _MIB, 835, 4814),
    Device("NVIDIA B200", "sm_100", 148, 227 * _KIB, 126 * _MIB, 2250, 8000),
    Device("NVIDIA GB200", "sm_100", 152, 227 * _KIB, 126 * _MIB, 2500, 8000),
    Device("AMD Instinct MI300X", "gfx942", 304, 64 * _KIB, 256 * _MIB, 1307, 5300),
    Device("AMD Instinct MI325X", "gfx942", 304, 64 * _KIB, 256 * _MIB, 1307, 6000),
)
_MIG_SLICE = re.compile(r"[\s_]MIG[\s_](?:[0-9]c\.)?([1-7])g\.[0-9]+gb\S*$", re.IGNORECASE)
_BY_ID = {device_id(device.name): device for device in CATALOGUE}


def find_device(name: str) -> Device | None:
    """The catalogue's entry for a device name, however it is spelled."""
    return _BY_ID.get(device_id(name))


def whole_card(name: str) -> str:
    """The name of the card that a MIG slice is part of. Any other name is returned as it is."""
    return _MIG_SLICE.sub("", name)


def cautious_device(name: str) -> Device:
    """The catalogue's entry, or what the name shows, with limits that every supported GPU meets."""
    if known := find_device(name):
        return known
    if (part := _MIG_SLICE.search(name)) and (card := find_device(whole_card(name))):
        # A card has seven compute units to give, and its cache is cut in eight.
        units = int(part[1])
        sm_count, l2_bytes = card.sm_count * units // 7, card.l2_bytes * units // 8
        return Device(name, card.arch, sm_count, card.smem_bytes, l2_bytes)
    # The start of an architecture's name is enough for the maker's defaults and the warp size.
    word = device_id(name)
    arch = "gfx9" if "instinct" in word else "gfx" if re.search("^amd|radeon", word) else "unknown"
    return Device(name, arch, 64, 64 * _KIB, 4 * _MIB)


def local_device(index: int | None = None) -> Device:
    """Describe a GPU of this machine. Imports torch."""
    try:
        import torch
    except ImportError:
        raise NoGpuError("this needs a GPU and torch: install moetune with the gpu extra") from None
    if not torch.cuda.is_available():
        raise NoGpuError("this needs a GPU, and torch finds none on this machine")
    found: Any = torch.cuda.get_device_properties(index)
    known = find_device(found.name)
    if torch.version.hip:
        arch, smem_bytes = found.gcnArchName.split(":")[0], found.shared_memory_per_block
    else:
        arch, smem_bytes = f"sm_{found.major}{found.minor}", found.shared_memory_per_block_optin
    return Device(
        name=found.name,
        arch=arch,
        sm_count=found.multi_processor_count,
        smem_bytes=smem_bytes,
        # AMD's last-level cache lies beyond the L2 that the driver reports.
        l2_bytes=max(found.L2_cache_size, known.l2_bytes if known else 0),
        tflops=known.tflops if known else None,
        bandwidth_gbs=known.bandwidth_gbs if known else None,
    )
