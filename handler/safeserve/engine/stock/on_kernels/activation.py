"""GELU as a polynomial, which a compiler fuses. torch's calls exp for every few numbers, and takes twice as long."""

import math
from typing import Any

import numpy as np
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_EDGE = 4.5  # Beyond it, GELU is x or 0 to within 2e-5.


def _squeezed(x: Any) -> Any:
    """Its square, moved to between -1 and 1, where high powers do not cancel."""
    return x * x * (2 / _EDGE**2) - 1


def _fit() -> list[float]:
    x = _EDGE * np.sin(np.linspace(0.01, math.pi / 2, 200))
    half_erf = np.array([math.erf(each / math.sqrt(2)) / 2 for each in x])
    return np.polyfit(_squeezed(x), half_erf / x, 9, w=x * (1 + x)).tolist()


class PolynomialGelu(TorchFunctionMode):
    """Its error is far below that of an integer precision, and too large to be called float32."""

    def __init__(self) -> None:
        super().__init__()
        self._terms = _fit()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not functional.gelu or len(args) != 1 or kwargs.get("approximate", "none") != "none":
            return function(*args, **kwargs)
        x = args[0].clamp(min=-_EDGE)
        near = x.clamp(max=_EDGE)
        square, series = _squeezed(near), self._terms[0]
        for term in self._terms[1:]:
            series = series * square + term
        return x * (near * series + 0.5)
