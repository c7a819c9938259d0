"""What each torch release, driver and SageMaker instance brings, for stacks that are not at hand."""

from typing import NamedTuple


class Torch(NamedTuple):
    version: str  # the patch release that the row was read from
    triton: str
    ptxas: str
    blackwell_ptxas: str | None  # triton takes this one from sm_100
    cuda: str  # of the default wheel


TORCH: dict[tuple[int, ...], Torch] = {
    (2, 0): Torch("2.0.1", "2.0.0", "12.0", None, "11.7"),
    (2, 1): Torch("2.1.0", "2.1.0", "12.1", None, "12.1"),
    (2, 2): Torch("2.2.2", "2.2.0", "12.3", None, "12.1"),
    (2, 3): Torch("2.3.1", "2.3.1", "12.3", None, "12.1"),
    (2, 4): Torch("2.4.1", "3.0.0", "12.4", None, "12.1"),
    (2, 5): Torch("2.5.1", "3.1.0", "12.4", None, "12.4"),
    (2, 6): Torch("2.6.0", "3.2.0", "12.4", None, "12.4"),
    (2, 7): Torch("2.7.1", "3.3.1", "12.4", "12.8", "12.6"),
    (2, 8): Torch("2.8.0", "3.4.0", "12.8", None, "12.8"),
    (2, 9): Torch("2.9.1", "3.5.1", "12.8", None, "12.8"),
    (2, 10): Torch("2.10.0", "3.6.0", "12.8", "12.9", "12.8"),
    (2, 11): Torch("2.11.0", "3.6.0", "12.8", "12.9", "13.0"),
    (2, 12): Torch("2.12.1", "3.7.1", "12.8", "13.1", "13.0"),
    (2, 13): Torch("2.13.0", "3.7.1", "12.8", "13.1", "13.0"),
    (2, 14): Torch("2.14.1", "3.8.0", "12.9", "13.3", "13.0"),
}

# The first driver of each CUDA version.
DRIVERS = {
    450: "11.0", 455: "11.1", 460: "11.2", 465: "11.3", 470: "11.4", 495: "11.5", 510: "11.6", 515: "11.7", 520: "11.8",
    525: "12.0", 530: "12.1", 535: "12.2", 545: "12.3", 550: "12.4", 555: "12.5", 560: "12.6", 570: "12.8", 575: "12.9",
    580: "13.0", 590: "13.1",
}  # fmt: skip


class GpuInstance(NamedTuple):
    gpu: str
    sm: int
    driver: int  # SageMaker's default for real-time endpoints. It accepts later ones, and no earlier one.


INSTANCES = {
    "p2": GpuInstance("K80", 37, 470),
    "p3": GpuInstance("V100", 70, 470),
    "g4dn": GpuInstance("T4", 75, 470),
    "g5": GpuInstance("A10G", 86, 470),
    "p4d": GpuInstance("A100", 80, 470),
    "p4de": GpuInstance("A100", 80, 470),
    "g6": GpuInstance("L4", 89, 535),
    "g6e": GpuInstance("L40S", 89, 535),
    "p5": GpuInstance("H100", 90, 535),
    "p5e": GpuInstance("H200", 90, 550),
    "p5en": GpuInstance("H200", 90, 550),
    "g7": GpuInstance("RTX PRO 4500", 120, 580),
    "g7e": GpuInstance("RTX PRO 6000", 120, 580),
    "p6-b200": GpuInstance("B200", 100, 580),
    "p6-b300": GpuInstance("B300", 103, 580),
    "p6e-gb200": GpuInstance("B200", 100, 580),
}

AMIS = {
    "al2-ami-sagemaker-inference-gpu-2": 535,
    "al2-ami-sagemaker-inference-gpu-2-1": 535,
    "al2-ami-sagemaker-inference-gpu-3-1": 550,
    "al2023-ami-sagemaker-inference-gpu-4-1": 580,
}


def ami_for(cuda: tuple[int, ...], least_driver: int = 0) -> str | None:
    """A driver also runs its major's later minors. Even CUDA 11 gets 535, for triton's CUDA 12 kernels."""
    driver = 535 if cuda < (12, 4) else 550 if cuda < (13,) else 580 if cuda < (14,) else None
    return next((name for name, its in AMIS.items() if driver and its >= max(driver, least_driver)), None)


def archs(cuda: tuple[int, ...], torch: tuple[int, ...]) -> tuple[str, ...]:
    """The GPUs that torch's wheel for this CUDA has kernels for."""
    if cuda < (12, 8):
        covered = {37: cuda < (12,), **dict.fromkeys((50, 60, 70, 75, 80, 86), True), 90: cuda >= (11, 8)}
    else:
        covered = {70: cuda < (13,) and torch < (2, 11), **dict.fromkeys((75, 80, 86, 90, 100, 120), True)}
    return tuple(f"sm_{sm}" for sm, built in covered.items() if built)
