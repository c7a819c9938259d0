"""How far a faster way of running a model may be from the stock model. Every probe takes its limits from here."""

from typing import NamedTuple


class Deviation(NamedTuple):
    vectors: float  # the distance between two outputs, relative to their length
    scores: float  # the difference between two probabilities

    def within(self, allowed: "Deviation") -> bool:
        return self.vectors <= allowed.vectors and self.scores <= allowed.scores

    def __str__(self) -> str:
        return f"moves the output by {self.vectors:.2%} and the scores by {self.scores:.2g}"


NO_DEVIATION = Deviation(0.0, 0.0)
# docs/precision.md has the errors of real models that these are drawn from.
FLOAT32 = Deviation(1e-4, 3e-4)
INT16 = Deviation(0.005, 0.005)
SIXTEEN_BITS = Deviation(0.045, 0.02)  # bfloat16 and float16. 0.045 is a cosine of 0.999.
INT8 = Deviation(0.2, 0.15)  # so coarse that it has to be asked for
INTEGERS = ("int16", "int8")
OF_PRECISION = {"float32": FLOAT32, "int16": INT16, "bfloat16": SIXTEEN_BITS, "float16": SIXTEEN_BITS, "int8": INT8}

# A generator's, relative to the spread of its logits over the vocabulary.
FLOAT32_LOGITS, SIXTEEN_BIT_LOGITS = 3e-4, 0.06
# For float32 in code that is not ours: a library with its own order of operations, or any module of a user's.
LIBRARY = Deviation(0.002, 0.002)


def widened(precision: str, rounding: Deviation) -> Deviation:
    """For a mode. Its probe has other texts than the precision's trial, and may find more of the same rounding."""
    limit = OF_PRECISION[precision]
    return Deviation(max(limit.vectors, 2 * rounding.vectors), max(limit.scores, 2 * rounding.scores))
