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
FLOAT32 = Deviation(0.002, 0.002)
SIXTEEN_BITS = Deviation(0.045, 0.02)  # 0.045 is a cosine of 0.999
SIXTEEN_BIT_LOGITS = 0.06  # a generator's, relative to their spread over the vocabulary
INT8 = Deviation(0.2, 0.15)  # so coarse that it has to be asked for
