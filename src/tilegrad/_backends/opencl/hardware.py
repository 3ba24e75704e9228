"""What an OpenCL device is like, from the properties that it reports and from its maker."""

from dataclasses import dataclass
from typing import Any

from tilegrad._kernels.machine import Machine, power_of_two_below

_GPU, _DEDICATED = 1 << 2, 1  # CL_DEVICE_TYPE_GPU and CL_LOCAL.


@dataclass(frozen=True)
class Family:
    """What OpenCL does not report. A core hosts whole groups, and may be several compute units."""

    units_per_core: int = 1
    multipliers: int = 64
    registers: int = 64
    threads: int = 256
    balance: float = 24


FAMILIES = {
    0x10DE: Family(multipliers=128, registers=128, balance=16),  # NVIDIA
    0x1002: Family(registers=128),  # AMD
    0x8086: Family(units_per_core=16, multipliers=128),  # Intel counts execution units.
    0x13B5: Family(multipliers=32, threads=64),  # Arm Mali turns large groups down.
    0x5143: Family(multipliers=256, threads=128),  # Qualcomm Adreno
}
"""By PCI vendor number. Only NVIDIA's row has been measured."""
_EMULATOR = Family(multipliers=128, registers=32, balance=16)


def is_gpu(device: Any) -> bool:
    return bool(device.type & _GPU)


def machine_of(device: Any) -> Machine:
    family = FAMILIES.get(device.vendor_id, Family()) if is_gpu(device) else _EMULATOR
    threads = min(family.threads, device.max_work_group_size, device.max_work_item_sizes[0])
    return Machine(
        gpu=True,
        emulated=not is_gpu(device),
        fast_local_memory=device.local_mem_type == _DEDICATED or not is_gpu(device),
        in_order=True,
        saves_registers=True,
        units=max(1, device.max_compute_units // family.units_per_core),
        multipliers=family.multipliers,
        registers=family.registers,
        balance=family.balance,
        threads=power_of_two_below(threads),
        local_bytes=min(device.local_mem_size, 48 << 10),
        most_arguments=1024 // 16,  # Every device takes 1,024 bytes: a pointer and an offset each.
        largest_allocation=min(device.max_mem_alloc_size, (4 << 30) - 256),
    )
