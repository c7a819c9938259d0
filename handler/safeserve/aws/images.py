"""Which container image to run on SageMaker, and whether a model can load in it."""

import json
import re
from pathlib import Path

from safeserve.checkpoint import older_tokenizers, older_transformers
from safeserve.checkpoint.folder import Checkpoint
from safeserve.checkpoint.older_tokenizers import Described
from safeserve.core.errors import FatalError
from safeserve.core.files import read_json
from safeserve.core.log import log
from safeserve.families import why_not_native

_REPOSITORY = "huggingface-pytorch-inference"
DEFAULT = "2.6.0"
# The tested images by their torch, with the tags for a CPU and for a GPU.
STOCK = {
    DEFAULT: ("2.6.0-transformers5.5.3-cpu-py312-ubuntu22.04", "2.6.0-transformers5.5.3-gpu-py312-cu124-ubuntu22.04"),
    "2.1.0": ("2.1.0-transformers4.37.0-cpu-py310-ubuntu22.04", "2.1.0-transformers4.37.0-gpu-py310-cu118-ubuntu20.04"),
}
_OLD_TRANSFORMERS, _OLD_TOKENIZERS = "4.37.0", (0, 15)  # in the 2.1.0 image
_USUAL_REGIONS = (
    "ap-northeast-1 ap-northeast-2 ap-south-1 ap-southeast-1 ap-southeast-2 ca-central-1 eu-central-1 eu-north-1 "
    "eu-west-1 eu-west-2 eu-west-3 sa-east-1 us-east-1 us-east-2 us-west-1 us-west-2"
)
_ACCOUNTS = dict.fromkeys(_USUAL_REGIONS.split(), "763104351884") | {
    "af-south-1": "626614931356", "ap-east-1": "871362719292", "ap-northeast-3": "364406365360",
    "ap-south-2": "772153158452", "ap-southeast-3": "907027046896", "ap-southeast-4": "457447274322",
    "ca-west-1": "204538143572", "cn-north-1": "727897471807", "cn-northwest-1": "727897471807",
    "eu-central-2": "380420809688", "eu-south-1": "692866216735", "eu-south-2": "503227376785",
    "il-central-1": "780543022126", "me-central-1": "914824155844", "me-south-1": "217643126080",
    "us-gov-east-1": "446045086412", "us-gov-west-1": "442386744353",
}  # fmt: skip


def choose(named: str | None, region: str | None, gpu: bool) -> str:
    """`named` is an image's address, or one of STOCK."""
    if named and named not in STOCK:
        if re.fullmatch(r"[\d.]+", named):
            raise FatalError(f"--image must be an image's whole address, or {' or '.join(STOCK)}; got {named!r}.")
        return named
    if not region:
        raise FatalError("No AWS region is set. Give --region, or set AWS_DEFAULT_REGION.")
    if region not in _ACCOUNTS:
        raise FatalError(f"safeserve does not know where {region} keeps AWS's images. Name one with --image.")
    domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
    return f"{_ACCOUNTS[region]}.dkr.ecr.{region}.{domain}/{_REPOSITORY}:{STOCK[named or DEFAULT][gpu]}"


def tag_of(image: str) -> str:
    return image.rpartition(":")[2]


def for_instance(image: str, gpu: bool) -> str:
    """A stock image's twin for the CPU or the GPU, in the same registry. Any other image stays as it is."""
    tags = next((tags for tags in STOCK.values() if is_stock(image) and tag_of(image) in tags), None)
    return f"{image.rpartition(':')[0]}:{tags[gpu]}" if tags else image


def is_stock(image: str) -> bool:
    return f"/{_REPOSITORY}:" in image


def is_slim(image: str) -> bool:
    return "slim" in _words(image)


def _words(image: str) -> set[str]:
    """Of its tag, which is all that says what it holds."""
    return set(re.split(r"[-._]", tag_of(image).lower()))


def check_architecture(host: str, has: str, image: str) -> None:
    """`has` is Arm or x86. An image whose tag names neither may be for both."""
    words = _words(image)
    for_x86, for_arm = is_stock(image) or bool(words & {"amd64", "x86"}), bool(words & {"arm64", "aarch64"})
    if for_x86 != for_arm and for_arm != (has == "Arm"):
        raise FatalError(
            f"{host} has an {has} CPU, and the image is for {'Arm' if for_arm else 'x86'}. Build safeserve's slim "
            f"image for linux/{'amd64' if for_arm else 'arm64'}, and give it as --image."
        )


def _check_slim(checkpoint: Checkpoint) -> None:
    """An adapter's archive has its merged weights as safetensors."""
    pickled = not checkpoint.adapter and checkpoint.weights.files[0].suffix != ".safetensors"
    if why := why_not_native(checkpoint) or (pickled and "its weights are a pickle of torch's"):
        raise FatalError(f"The slim image has only the mode native, which cannot run this model: {why}.")


def model_types() -> dict[str, list[str]]:
    """Those that the transformers of each of AWS's images knows."""
    listed = json.loads(Path(__file__).with_name("model_types.json").read_bytes())
    return {version: names.split() for version, names in listed.items()}


def why_unreadable_in_old_image(tokenizer: Described) -> str | None:
    why = older_tokenizers.why_unreadable(tokenizer, _OLD_TOKENIZERS)
    return why and f"The tokenizer {why}, which the tokenizers library in SageMaker's 2.1.0 image cannot follow."


def check_loads(checkpoint: Checkpoint, image: str, carries_answers: bool, tokenizer: Described | None = None) -> None:
    """A stock image's ping is healthy whatever happens, so there a model would fail only at its first request.

    An archive that `carries_answers` needs none of the image's transformers. `tokenizer` is the one that it carries.
    """
    if is_slim(image):
        _check_slim(checkpoint)
    if not is_stock(image):
        return
    found = re.search(r"transformers([\d.]+)", tag_of(image))
    version = found[1] if found else None
    brings = [each.name for each in checkpoint.code.glob("*")]
    if version not in model_types() or {"requirements.txt", "transformers"} & set(brings):
        log.warning("safeserve cannot tell which libraries the endpoint will have, so its first answer will show")
        return
    remedy = "Choose a newer image, or safeserve's own, with --image."
    handover, kind = checkpoint.handover, checkpoint.config.get("model_type")
    if handover and handover.package.replace("-", "_") not in brings:
        raise FatalError(
            f"The model needs {handover.package}, because {handover.reason}, and the image lacks it. "
            "List it in code/requirements.txt in the model's folder, or use safeserve's own image."
        )
    if tokenizer is None and isinstance(checkpoint.tokenizer, Path):
        tokenizer = read_json(checkpoint.tokenizer / "tokenizer.json")
    if version == _OLD_TRANSFORMERS and (why := why_unreadable_in_old_image(tokenizer or {})):
        raise FatalError(f"{why} {remedy}")
    if carries_answers:
        return
    if checkpoint.tokenizer and kind not in model_types()[version] and not checkpoint.trusted:
        raise FatalError(f"The image has transformers {version}, which does not know {kind}. {remedy}")
    try:
        older_transformers.config_changes(checkpoint.config, version)
    except FatalError as error:
        raise FatalError(f"In the image, {str(error).removesuffix(' Upgrade it.')} {remedy}") from None
