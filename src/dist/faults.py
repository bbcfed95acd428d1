"""Tells from an error's text whether the hardware is at fault."""

import re

# The words of CUDA, NVML, NCCL and torch. To CUDA, a GPU that has fallen off the bus is a launch
# failure or an unknown error.
HARDWARE = re.compile(
    r"uncorrectable (ECC|NVLink) error|fallen off the bus|GPU is lost|or a hardware error"
    r"|CUDA error: (unspecified launch failure|unknown error)"
    r"|nccl(System|Remote)Error|unhandled system error|remote process exited"
)
# These come back at every start, whatever error NCCL makes of them.
SOFTWARE = re.compile(r"illegal (memory access|instruction)|misaligned address|device-side assert")


def is_hardware_fault(cause: str) -> bool:
    return bool(HARDWARE.search(cause)) and not is_kernel_bug(cause)


def is_kernel_bug(cause: str) -> bool:
    return bool(SOFTWARE.search(cause))
