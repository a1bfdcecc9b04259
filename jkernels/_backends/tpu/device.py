"""The TPU that a program is compiled for, and the arithmetic of dividing arrays to fit it."""

import re

from jkernels._core import Device, cdiv

SUBLANES, LANES = 8, 128  # of a register of float32
PACKED_SUBLANES = 16  # of a register of bfloat16

# By default a kernel gets 16 MiB of VMEM on v5e. The rest is left for registers that spill.
VMEM_BYTES = 12 * 2**20
# From v5 on a core has at least 64 MiB, but what a kernel asks for is lost to the ops around it.
RAISED_VMEM_LIMIT, RAISED_VMEM_BYTES = 56 * 2**20, 44 * 2**20
MAX_INDEX = 2**30

# A grid step has a fixed cost, so it should move about this many registers each way.
STEP_REGISTERS = 512


def is_too_old(device: Device) -> bool:
    """Whether it is known to be older than v5."""
    return bool(re.match(r"TPU v[2-4]\b", device.kind))


def even_part(size: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal parts, each a `multiple` and if possible at most `most`."""
    units = cdiv(size, multiple)
    return cdiv(units, cdiv(units, max(most // multiple, 1))) * multiple
