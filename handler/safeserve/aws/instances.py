"""What an instance type has, whether an image can run on it, and which host image's driver suits both."""

import functools
import re

from safeserve.aws.images import check_architecture, is_slim, is_stock, tag_of
from safeserve.core.errors import FatalError
from safeserve.diagnostics import rules, tables, what_if
from safeserve.diagnostics.stack import cuda_of_tag, release

_OUR_TORCH = "2.13.0"  # for an image whose tag names none


def has_gpu(instance_type: str) -> bool:
    return re.match(r"ml\.[gp]\d", instance_type) is not None


def has_local_disk(instance_type: str) -> bool:
    """Then SageMaker attaches no volume, and refuses a size or a key for one."""
    return re.match(r"ml\.(g\d|p[4-9]|trn|[a-z]+\d+[a-z]?dn?\.)", instance_type) is not None


@functools.cache
def _known(shape: str) -> list[str]:
    """botocore has the lists, and leaves the check to AWS, which makes it after the upload."""
    import botocore.session

    return botocore.session.get_session().get_service_model("sagemaker").shape_for(shape).enum


def check_type(instance_type: str, image: str) -> None:
    if instance_type not in _known("ProductionVariantInstanceType"):
        raise FatalError(
            f"--instance-type must be like ml.g4dn.xlarge; got {instance_type!r}. If it is a new type, upgrade boto3."
        )
    check_architecture(instance_type, "Arm" if re.match(r"ml\.([cmrt]\d+g|p6e-gb)", instance_type) else "x86", image)
    if is_slim(image) and has_gpu(instance_type):
        raise FatalError(f"{instance_type} has a GPU, and the slim image has no torch to use it with.")
    if is_stock(image) and instance_type.startswith(("ml.inf", "ml.trn")):
        raise FatalError(f"safeserve cannot use the accelerator of {instance_type}, which you would pay for.")


def choose_ami(instance_type: str, image: str, cuda: str | None, named: str | None) -> str | None:
    """Refuses what `safeserve doctor` knows cannot work."""
    if named and named not in (amis := _known("ProductionVariantInferenceAmiVersion")):
        raise FatalError(f"--ami must be one of {', '.join(amis)}; got {named!r}. If it is a new one, upgrade boto3.")
    if not has_gpu(instance_type):
        return named
    tag = tag_of(image)
    cuda = cuda or cuda_of_tag(tag)
    if not release(cuda) and (is_stock(image) or not named):
        found = "is for the CPU" if re.search(r"\bcpu\b", tag) else "does not name its CUDA version, as cu130 would"
        raise FatalError(f"{instance_type} has a GPU, and the image's tag {found}. Change the image, or give --cuda.")
    instance = tables.INSTANCES.get(instance_type.split(".")[1])
    if not (ami := named or tables.ami_for(release(cuda), instance.driver if instance else 0)):
        raise FatalError(f"safeserve knows no SageMaker driver for CUDA {cuda}. Name the host image with --ami.")
    if instance and (driver := tables.AMIS.get(ami)):
        if driver < instance.driver:
            raise FatalError(f"{instance_type} needs driver {instance.driver} or later, and {ami} has {driver}.")
        _check_pairing(instance_type, instance.sm, driver, tag, release(cuda))
    return ami


def _check_pairing(instance_type: str, sm: int, driver: int, tag: str, cuda: tuple[int, ...]) -> None:
    if not cuda:
        return
    torch = (
        found[0] if (found := re.match(r"2\.\d+\.\d+(?=-)", tag)) and release(found[0]) in tables.TORCH else _OUR_TORCH
    )
    major, minor = (*cuda, 0)[:2]
    if failure := rules.why_no_cuda(what_if.describe_stack(sm, str(driver), f"{torch}+cu{major}{minor}")):
        raise FatalError(f"The image {tag} cannot run on {instance_type}: {failure.cause}. Change one of them.")
