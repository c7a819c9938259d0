"""Every setting, and where it comes from: defaults, safeserve.json, SAFESERVE_* variables, then flags."""

import contextlib
import difflib
import json
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any

from safeserve.core import modes, task_names
from safeserve.core.errors import FatalError
from safeserve.core.log import log
from safeserve.core.parameters import overridden

FILE_NAME = "safeserve.json"
FILE_VERSION = 1
PREFIX = "SAFESERVE_"
KEY_VARIABLE = "SAFESERVE_API_KEY"  # It is not a setting, so that no archive, status or log can come to hold it.
SERVER_VARIABLE = "SAFESERVE_SERVER"  # for `serve`, unless its flags ask for another
HOST_MESSAGE_LIMIT = 6_553_500  # TorchServe's default max_request_size and max_response_size
SERVE_DEFAULTS: dict[str, Any] = {"max_reply_bytes": 64 * 2**20}  # under `safeserve serve`, which owns its host
PROFILES = ("pipeline", "hub", "tei", "torchserve")
_OPERATORS_OWN = ("cache_dir", "cache_size", "status_dir", "prefix_cache")
# SageMaker's and TGI's. Ours outrank them.
_OTHER_VARIABLES = {
    "HF_TASK": "task",
    "HF_TRUST_REMOTE_CODE": "trust_remote_code",
    "SAGEMAKER_MODEL_SERVER_WORKERS": "workers",
    "MAX_INPUT_LENGTH": "max_input_tokens",
    "MAX_INPUT_TOKENS": "max_input_tokens",
    "MAX_TOTAL_TOKENS": "max_total_tokens",
    "MAX_BATCH_PREFILL_TOKENS": "max_batch_prefill_tokens",
    "MAX_BATCH_TOTAL_TOKENS": "max_batch_total_tokens",
}


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise ValueError("true or false")
    return text.lower() in ("true", "1", "yes", "on")


def _sharing(text: str) -> str:
    try:
        return "auto" if text.lower() == "auto" else str(boolean(text)).lower()
    except ValueError:
        raise ValueError("auto, true or false") from None


def size(text: str) -> int:
    """In bytes. As on Kubernetes, G counts in thousands, and Gi in 1,024s."""
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT])(I?)B?", text.upper())) or not float(found[1]):
        raise ValueError("like 4GiB or 500MB")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** (1 + "KMGT".index(found[2])))


def _size(text: str) -> str:
    """It stays as it was written, since a bare number would not be taken back."""
    size(text)
    return text


def _count(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        digits = text.replace("_", "")
        if not digits.isdecimal() or not least <= int(digits) < 2**30:
            raise ValueError(f"a whole number from {least} to {2**30 - 1:,}")
        return int(digits)

    return parse


def _seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value <= 1e6:
        raise ValueError("a number of seconds above 0, up to 1,000,000")
    return value


def _probability(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1:
        raise ValueError("a number from 0 to 1")
    return value


def _choice(*names: str, **aliases: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        name = aliases.get(text.lower(), text.lower())
        if name not in names:
            raise ValueError("one of " + ", ".join(names))
        return name

    return parse


def _modes(text: str) -> tuple[str, ...]:
    words = dict.fromkeys(("off", "false", "no", "none", "0"), "eager") | dict.fromkeys(("on", "true", "1"), "auto")
    names = text.translate(str.maketrans("[],\"'", "     ")).split()
    names = [words.get(name.lower(), name if modes.is_import_path(name) else name.lower()) for name in names]
    return tuple(name for name in dict.fromkeys(names) if name != "auto")


def _task(text: str) -> str:
    if re.fullmatch(r"translation_[a-z_]+_to_[a-z_]+", text.lower()):
        return text.lower()
    name = text.lower().replace("_", "-")
    if (name := task_names.ALIASES.get(name, name)) not in ("auto", *task_names.NAMES):
        raise ValueError(f"one of auto, {', '.join(task_names.NAMES)}, or like translation_en_to_de")
    return name


def _sizes(text: str) -> tuple[str, ...]:
    entries = tuple(text.replace(" ", "").split(","))
    if not all(re.fullmatch(r"(\d+|cpu)=\d+(\.\d+)?[KMG]i?B", entry) for entry in entries):
        raise ValueError("like 0=10GiB,1=10GiB,cpu=30GiB")
    return entries


def _path(text: str) -> str:
    return str(Path(text).expanduser().absolute())


def _object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ValueError('a JSON object, like {"split": "paragraph"}')
    return value


def _prompts(text: str) -> dict[str, str]:
    with contextlib.suppress(ValueError):
        if all(isinstance(each, str) for each in _object(text).values()):
            return _object(text)
    raise ValueError('a JSON object of texts, like {"query": "query: "}')


def _settings_under(heading: str) -> Callable[..., Any]:
    """`--help` lists the settings under these headings."""

    def setting(default: Any, parse: Callable[[str], Any], text: str) -> Any:
        metadata = {"parse": parse, "help": text, "heading": heading}
        if isinstance(default, dict):
            return field(default_factory=dict, hash=False, metadata=metadata)
        return field(default=default, metadata=metadata)

    return setting


_model = _settings_under("model")
_speed = _settings_under("speed")
_limit = _settings_under("request limits")
_generation = _settings_under("text generation")
_operation = _settings_under("time-outs and monitoring")


_PRECISIONS = _choice(
    "auto", "float32", "bfloat16", "float16", "int16", "int8", fp32="float32", bf16="bfloat16", fp16="float16"
)


@dataclass(frozen=True)
class Settings:
    task: str = _model("auto", _task, "a transformers pipeline's name, such as summarization; auto follows the model")
    profile: str = _model("auto", _choice("auto", *PROFILES), "whose reply format to use: " + ", ".join(PROFILES))
    trust_remote_code: bool = _model(False, boolean, "run the Python code that comes with the model")
    threshold: float | None = _model(None, _probability, 'a classifier says "unsure" when its score is below this')
    calibration: bool = _model(True, boolean, "apply the temperature and threshold in the model's calibration.json")
    parameters: Mapping[str, Any] = _model({}, _object, "defaults for a request's parameters, as a JSON object")
    prompts: Mapping[str, str] = _model({}, _prompts, "prompts by name, as a JSON object")
    device: str = _model("auto", _choice("auto", "cpu", "cuda", gpu="cuda"), "auto, cpu or cuda")

    compile: tuple[str, ...] = _speed((), _modes, "auto, off, or compile modes to try first, such as aot,eager")
    wait_for_compile: bool = _speed(False, boolean, "finish compiling before taking requests")
    precision: str = _speed("auto", _PRECISIONS, "auto, float32, bfloat16, float16, int16 or int8")
    threads: int = _speed(0, _count(0), "most threads for each worker; 0 shares the cores among the workers")
    workers: int = _speed(0, _count(0), "engines for the model; 0 means one for each GPU, or else one")
    batch_tokens: int = _speed(0, _count(0), "tokens in one forward pass; 0 chooses for the device")
    cache_dir: str = _speed("", _path, "where compiled models are kept (default: ~/.cache/safeserve)")
    cache_size: str = _speed("10GiB", _size, "the most that the cache holds; the least recently used goes first")
    preload: bool = _speed(True, boolean, "keep torch imported in a second process, to recover faster from a crash")

    truncate: bool = _limit(True, boolean, "truncate a text that is too long for the model, rather than refuse it")
    max_body_bytes: int = _limit(HOST_MESSAGE_LIMIT, _count(1), "largest request body")
    max_reply_bytes: int = _limit(HOST_MESSAGE_LIMIT, _count(1), "largest reply body")
    max_texts: int = _limit(300_000, _count(1), "most texts in a request")
    max_text_chars: int = _limit(2_000_000, _count(1), "most characters in a text")
    max_input_tokens: int = _limit(0, _count(0), "longest text or prompt; 0 follows the model, up to 8,192")
    max_windows: int = _limit(256, _count(1), "most windows or pieces of one long text, and most candidate labels")
    max_open_requests: int = _limit(1024, _count(1), "most unanswered requests for a worker; more are refused")
    max_open_bytes: int = _limit(0, _count(0), "most bytes in their bodies; 0 leaves room for five of the largest")

    max_new_tokens: int = _generation(0, _count(0), "for a request that does not say; 0 follows the model")
    max_total_tokens: int = _generation(0, _count(0), "longest prompt plus new tokens; 0 follows the model")
    max_batch_prefill_tokens: int = _generation(0, _count(0), "prompt tokens in one step; 0 chooses for the device")
    max_batch_total_tokens: int = _generation(0, _count(0), "size of the KV cache in tokens; 0 follows the free memory")
    prefix_cache: str = _generation("auto", _sharing, "share prefixes: auto (by prompt_cache_key), true or false")
    num_shard: int = _generation(1, _count(1), "split each layer over this many GPUs, or processes on a CPU")
    model_parallel: bool = _generation(False, boolean, "spread the model's layers over the visible GPUs")
    max_memory: tuple[str, ...] = _generation((), _sizes, "with --model-parallel, each device's share: 0=9GiB,cpu=9GiB")

    request_timeout: float = _operation(600.0, _seconds, "time after which a request gets a 504")
    stream_timeout: float | None = _operation(None, _seconds, "the same for a stream (default: request_timeout)")
    hang_timeout: float = _operation(20.0, _seconds, "time without progress after which the model is restarted")
    start_timeout: float = _operation(1200.0, _seconds, "time allowed for the start")
    compile_timeout: float = _operation(900.0, _seconds, "CPU time allowed for compiling and testing one mode")
    status_dir: str = _operation("", _path, "a folder where each worker keeps its status as PID.json")

    @property
    def is_spread(self) -> bool:
        """Whether one engine has several devices."""
        return self.model_parallel or self.num_shard > 1

    def time_allowed(self, streamed: bool) -> tuple[float, str]:
        """A request's seconds, and the setting that gives them."""
        if streamed and self.stream_timeout:
            return self.stream_timeout, "stream_timeout"
        return self.request_timeout, "request_timeout"


FIELDS: dict[str, Field[Any]] = {entry.name: entry for entry in fields(Settings)}


def gather(
    folder: Path, environ: Mapping[str, str], flags: Mapping[str, str] = {}, inherited: Mapping[str, Any] = {}
) -> dict[str, Any]:
    """The checked values that someone has set, by name. `inherited` are those that another server's files imply."""
    others = {
        name: value
        for key, name in _OTHER_VARIABLES.items()
        for value in checked({name: environ.get(key)}, lambda _: key).values()  # noqa: B023
    }
    if (megabytes := environ.get("SAGEMAKER_MAX_PAYLOAD_IN_MB", "")).isdecimal():  # a batch transform's; 0: no limit
        others["max_body_bytes"] = max(HOST_MESSAGE_LIMIT, min(int(megabytes) or 100, 100) * 2**20)
    variables = {
        key.removeprefix(PREFIX).lower(): value
        for key, value in environ.items()
        if key.startswith(PREFIX) and key not in (KEY_VARIABLE, SERVER_VARIABLE) and not _set_by_kubernetes(key)
    }
    models_own = {
        **checked(inherited, lambda name: f"The value for {name} in setup_config.json or model-config.yaml"),
        **_read_file(folder / FILE_NAME),
    }
    operators = layered(
        others | checked(variables, lambda name: PREFIX + name.upper()),
        checked(flags, lambda name: "--" + name.replace("_", "-")),
    )
    return layered(_within_its_rights(models_own, folder, bool(operators.get("trust_remote_code"))), operators)


def layered(lower: Mapping[str, Any], higher: Mapping[str, Any]) -> dict[str, Any]:
    """Parameters and prompts are overridden one by one, so that setting one does not drop the others."""
    values = {**lower, **higher}
    if "parameters" in lower and "parameters" in higher:
        values["parameters"] = overridden(lower["parameters"], higher["parameters"])
    if "prompts" in lower and "prompts" in higher:
        values["prompts"] = lower["prompts"] | higher["prompts"]
    return values


def is_from_the_hub(folder: Path) -> bool:
    """The Hub's client keeps a model in models--OWNER--NAME/snapshots/COMMIT."""
    parents = folder.resolve().parents
    return any(each.name == "snapshots" and each.parent.name.startswith("models--") for each in parents)


def _within_its_rights(values: dict[str, Any], folder: Path, trusted: bool) -> dict[str, Any]:
    """A model's own files choose no code to run. A stranger's have no say over the disk, or over callers' privacy."""
    values = dict(values)
    if "compile" in values and not trusted:
        named = values["compile"]
        values["compile"] = tuple(modes.Untrusted(mode) if modes.is_import_path(mode) else mode for mode in named)
    if is_from_the_hub(folder):
        for name in [name for name in values if name in _OPERATORS_OWN]:
            log.warning("%s in %s is not applied, because a model from the Hub cannot set it", name, folder / FILE_NAME)
            del values[name]
    return values


def trusts_code(environ: Mapping[str, str], flags: Mapping[str, str] = {}) -> bool:
    """Known before the model is fetched, since its own files have no say in it."""
    return bool(gather(Path(os.devnull), environ, flags).get("trust_remote_code"))


def to_environ(values: Mapping[str, Any]) -> dict[str, str]:
    """A variable speaks for the operator, so modes that the model's files may not choose stay in those files."""
    if any(isinstance(mode, modes.Untrusted) for mode in values.get("compile", ())):
        values = {name: value for name, value in values.items() if name != "compile"}
    return {PREFIX + name.upper(): _as_text(value) for name, value in values.items()}


def to_file(values: Mapping[str, Any]) -> str:
    return json.dumps({"version": FILE_VERSION, **values}, indent=2) + "\n"


def _set_by_kubernetes(key: str) -> bool:
    # A Service whose name starts with "safeserve" puts SAFESERVE_PORT and its like into every pod.
    return bool({"PORT", "SERVICE"} & set(key.split("_")))


def _as_text(value: Any) -> str:
    if isinstance(value, Mapping):
        return json.dumps(dict(value), default=str)
    if isinstance(value, list | tuple):
        return ",".join(map(str, value)) or "auto"
    if isinstance(value, float) and value.is_integer():  # Some writers of JSON give every number a point.
        return str(int(value))
    return "" if value is None else str(value).strip()


def checked(values: Mapping[str, Any], where: Callable[[str], str]) -> dict[str, Any]:
    found = {}
    for name, value in values.items():
        if name not in FIELDS:
            close = difflib.get_close_matches(name.lower(), FIELDS, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"The settings are: {', '.join(FIELDS)}."
            raise FatalError(f"{where(name)} is not a setting. {hint}")
        if text := _as_text(value):
            try:
                found[name] = FIELDS[name].metadata["parse"](text)
            except ValueError as error:
                raise FatalError(f"{where(name)} must be {error}; got {text!r}.") from None
    return found


def _read_file(path: Path) -> dict[str, Any]:
    try:
        return from_file(path.read_bytes(), str(path)) if path.exists() else {}
    except OSError as error:
        raise FatalError(f"{path} cannot be read: {error}.") from None


def from_file(content: bytes, path: str) -> dict[str, Any]:
    try:
        values = json.loads(content or b"{}")
    except ValueError as error:
        raise FatalError(f"{path} cannot be read as JSON: {error}.") from None
    if not isinstance(values, dict):
        raise FatalError(f'{path} must hold one JSON object, such as {{"compile": "off"}}.')
    version = values.pop("version", FILE_VERSION)
    if not re.fullmatch(rf"{FILE_VERSION}(\.0+)?", str(version)):
        raise FatalError(f"{path} has version {version!r}, and this safeserve reads {FILE_VERSION}. Upgrade safeserve.")
    if "trust_remote_code" in values:
        raise FatalError(f"{path} cannot vouch for its own model's code. Set {PREFIX}TRUST_REMOTE_CODE on the server.")
    return checked(values, lambda name: f'"{name}" in {path}')
