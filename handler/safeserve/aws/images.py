"""Which container image to run on SageMaker, and which host image has a driver that suits it."""

import re

from safeserve.core.errors import FatalError
from safeserve.diagnostics import tables
from safeserve.diagnostics.stack import cuda_of_tag, release

_STOCK = "763104351884.dkr.ecr.{region}.amazonaws.com/huggingface-pytorch-inference:2.1.0-transformers4.37.0-{flavour}"
# Other regions have their own accounts.
_STOCK_REGIONS = re.compile(
    r"us-(east|west)-[12]|ca-central-1|sa-east-1|eu-(west-[123]|central-1|north-1)|ap-(south-1|southeast-[12]|northeast-[12])"
)


def has_gpu(instance_type: str) -> bool:
    return re.match(r"ml\.[gp]\d", instance_type) is not None


def stock_image(region: str | None, gpu: bool) -> str:
    if not region:
        raise FatalError("No AWS region is set. Give --region, or set AWS_DEFAULT_REGION.")
    if not _STOCK_REGIONS.fullmatch(region):
        raise FatalError(f"safeserve does not know where {region} keeps AWS's images. Name one with --image.")
    return _STOCK.format(region=region, flavour="gpu-py310-cu118-ubuntu20.04" if gpu else "cpu-py310-ubuntu22.04")


def choose_ami(instance_type: str, image: str, cuda: str | None) -> str | None:
    if not has_gpu(instance_type):
        return None
    tag = image.rpartition(":")[2]
    cuda = cuda or cuda_of_tag(tag)
    if not release(cuda):
        found = "is for the CPU" if re.search(r"\bcpu\b", tag) else "does not name its CUDA version, as cu130 would"
        raise FatalError(f"{instance_type} has a GPU, and the image's tag {found}. Change the image, or give --cuda.")
    if not (ami := tables.ami_for(release(cuda))):
        raise FatalError(f"safeserve knows no SageMaker driver for CUDA {cuda}. Name the host image with --ami.")
    return ami
