"""A stack that is described, rather than read from this machine."""

import re

from safeserve.core.errors import FatalError
from safeserve.diagnostics import tables
from safeserve.diagnostics.stack import Stack, cuda_of_tag, ptxas_variable, release


def on_instance(instance_type: str) -> tables.GpuInstance:
    family = instance_type.lower().removeprefix("ml.").partition(".")[0]
    if family not in tables.INSTANCES:
        raise FatalError(
            f"{instance_type} has no GPU that safeserve knows. Give --sm, or one of: {', '.join(tables.INSTANCES)}."
        )
    return tables.INSTANCES[family]


def torch_of_image(image: str) -> str:
    """AWS's tags start with torch's version, and name the CUDA."""
    tag = image.rpartition(":")[2]
    if not (found := re.match(r"\d+\.\d+(\.\d+)?", tag)) or not (cuda_of_tag(tag) or "cpu" in tag):
        raise FatalError(
            f"{tag!r} is not a whole tag, like 2.1.0-transformers4.37.0-gpu-py310-cu118-ubuntu20.04. Or give --torch."
        )
    cuda = cuda_of_tag(tag)
    return f"{found[0]}+{'cu' + cuda.replace('.', '') if cuda else 'cpu'}"


def describe_stack(sm: int, driver: str, torch: str, triton: str | None = None, gpu: str | None = None) -> Stack:
    """Compilers are taken to be installed."""
    if (row := tables.TORCH.get(release(torch))) is None:
        raise FatalError(f"safeserve knows torch 2.0 to {list(tables.TORCH.values())[-1].version}; got {torch!r}.")
    if not (reached := [cuda for first, cuda in tables.DRIVERS.items() if release(driver)[:1] >= (first,)]):
        raise FatalError(
            f"The driver must be a number from {min(tables.DRIVERS)} up, like 535 or 535.183.01; got {driver!r}."
        )
    source = next(
        (each for each in tables.TORCH.values() if release(each.triton) == release(triton or row.triton)), None
    )
    if source is None:
        raise FatalError(f"safeserve does not know triton {triton!r}.")
    cuda = None if torch.endswith("+cpu") else cuda_of_tag(torch) or row.cuda
    return Stack(
        torch=torch,
        torch_cuda=cuda,
        torch_archs=tables.archs(release(cuda), release(torch)) if cuda else (),
        triton=triton or row.triton,
        triton_pin=f"=={row.triton}",
        gpu=gpu,
        sm=sm,
        driver=driver,
        driver_cuda=reached[-1],
        ptxas_version=(source.blackwell_ptxas if sm >= 100 else None) or source.ptxas,
        ptxas_variable=ptxas_variable(release(triton or row.triton), sm >= 100 and bool(source.blackwell_ptxas)),
        cc="assumed",
        cxx="assumed",
    )
