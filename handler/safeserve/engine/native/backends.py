"""Whether the mode native can run a model here, and on which operations."""

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core.modes import Backend
from safeserve.core.settings import Settings
from safeserve.core.tolerances import INTEGERS
from safeserve.engine.native.kernels import library
from safeserve.families import why_not_native
from safeserve.ipc.messages import ModelInfo

SPREAD = "a model that is spread over devices runs eagerly"
_ON_KERNELS = ("float32", *INTEGERS)


def why_not(checkpoint: Checkpoint, settings: Settings) -> str | None:
    """On any device, and in any precision."""
    if settings.is_spread:
        return SPREAD
    return why_not_native(checkpoint)


def why_not_on_kernels(precision: str) -> str | None:
    if precision not in ("auto", *_ON_KERNELS):
        return f"it has {', '.join(_ON_KERNELS)}, and the model runs in {precision}"
    return None


def choose(checkpoint: Checkpoint, device: str, stock: ModelInfo) -> Backend:
    """Where the stock model runs too. NumPy would be slower than that. Raises NotImplementedError with the reason."""
    if device == "cuda":
        cause = "on a GPU it has no int8"
    elif not library.best_library():
        cause = library.why_no_library()
    elif stock.loaded_as != "float32":
        cause = f"its integer precisions need float32 to start from, and the model was loaded in {stock.loaded_as}"
    elif found := why_not_on_kernels(stock.precision):
        cause = found
    else:
        return Backend.KERNELS
    # On a CPU, an encoder gains nothing from torch's operations. A generator gains its own attention.
    if stock.precision not in INTEGERS and (device == "cuda" or checkpoint.generates):
        return Backend.TORCH
    raise NotImplementedError(cause)
