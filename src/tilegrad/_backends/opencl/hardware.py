"""What an OpenCL device is like, from the properties that it reports and from its maker."""

import re
from dataclasses import dataclass
from typing import Any

from tilegrad._kernels.machine import Machine, power_of_two_below

_GPU, _DEDICATED, _FMA = 1 << 2, 1, 1 << 5  # CL_DEVICE_TYPE_GPU, CL_LOCAL and CL_FP_FMA.


@dataclass(frozen=True)
class Vendor:
    """What OpenCL does not report. A core hosts whole groups, and may be several compute units."""

    units_per_core: int = 1
    multipliers: int = 64
    registers: int = 64
    most_registers: int = 0
    threads: int = 256
    balance: float = 24
    emulates_fma: bool = False


VENDORS = {
    "nvidia": Vendor(multipliers=128, registers=128, most_registers=256, balance=16),
    "amd|advanced micro devices": Vendor(registers=128),
    "intel": Vendor(units_per_core=16, multipliers=128),  # Intel counts execution units.
    "arm": Vendor(multipliers=32, threads=64, emulates_fma=True),  # Mali turns large groups down.
    "qualcomm": Vendor(multipliers=256, threads=128),
}
"""By the vendor's name, since Arm's driver reports many numbers. Only NVIDIA's row is measured."""
_EMULATOR = Vendor(multipliers=128, registers=32, balance=16)


def is_gpu(device: Any) -> bool:
    return bool(device.type & _GPU)


def _vendor_of(device: Any) -> Vendor:
    if not is_gpu(device):
        return _EMULATOR
    for names, vendor in VENDORS.items():
        if re.search(rf"\b({names})\b", device.vendor, re.IGNORECASE):
            return vendor
    return Vendor()


def _has_fma(device: Any) -> bool:
    """Mesa emulates it on many GPUs, and its `mad` is the fastest form on all of them."""
    if _vendor_of(device).emulates_fma or "Mesa" in device.platform.vendor:
        return False
    return bool(device.single_fp_config & _FMA)


def machine_of(device: Any) -> Machine:
    vendor = _vendor_of(device)
    threads = min(vendor.threads, device.max_work_group_size, device.max_work_item_sizes[0])
    return Machine(
        gpu=True,
        emulated=not is_gpu(device),
        fast_local_memory=device.local_mem_type == _DEDICATED or not is_gpu(device),
        has_fma=_has_fma(device),
        has_float64="cl_khr_fp64" in device.extensions,
        in_order=True,
        saves_registers=True,
        units=max(1, device.max_compute_units // vendor.units_per_core),
        multipliers=vendor.multipliers,
        registers=vendor.registers,
        most_registers=vendor.most_registers,
        balance=vendor.balance,
        threads=power_of_two_below(threads),
        local_bytes=min(device.local_mem_size, 48 << 10),
        most_arguments=1024 // 16,  # Every device takes 1,024 bytes: a pointer and an offset each.
        largest_allocation=min(device.max_mem_alloc_size, (4 << 30) - 256),
    )
