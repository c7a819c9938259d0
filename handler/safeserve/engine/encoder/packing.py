"""Decides which texts share a row, and which rows share a forward pass."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from safeserve.core.layouts import PACKED, SINGLE

NARROWEST = 3  # Compilers treat a size of 1 as a case of its own, and BART shifts its row by one.
_SMALLEST_BUCKET = 16
_MOST_BUCKET_ROWS = 64


class Shape(NamedTuple):
    rows: int
    width: int


class Arrangement(NamedTuple):
    rows: list[list[int]]  # each row's texts, by index
    shape: Shape


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


@dataclass(frozen=True)
class Packer:
    layout: str
    max_tokens: int
    budget: int
    bucketed: bool = False  # CUDA graphs take only the shapes that were captured
    row_width: int = 64  # torch's attention grows with the square of this, and at 64 it is still a few percent

    def arrange(self, lengths: list[int]) -> Iterator[Arrangement]:
        order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        rows = self._pack(order, lengths) if self.layout == PACKED else [[index] for index in order]
        fills = [sum(lengths[index] for index in row) for row in rows]
        start = 0
        while start < len(rows):
            width = self._width(fills[start])
            end = min(len(rows), start + self.most_rows(width))
            # Rows come longest first. Once they would be half padding, a narrower pass is cheaper.
            end = next((row for row in range(start + 1, end) if width > self.row_width and 2 * fills[row] < width), end)
            count = _power_of_two(end - start) if self.bucketed else end - start
            yield Arrangement(rows[start:end], Shape(count, width))
            start = end

    def widths(self) -> list[int]:
        """The bucket widths."""
        return sorted({self._bucket(1 << power) for power in range(self.max_tokens.bit_length() + 1)})

    def buckets(self) -> list[Shape]:
        """Every shape that `arrange` can give when bucketed."""
        return [
            Shape(1 << power, width) for width in self.widths() for power in range(self.most_rows(width).bit_length())
        ]

    def most_rows(self, width: int) -> int:
        if self.layout == SINGLE:
            return 1
        rows = max(1, math.ceil(self.budget * 1.25 / width))  # a step's budget counts tokens, not their padding
        return min(_MOST_BUCKET_ROWS, _power_of_two(rows + 1) // 2) if self.bucketed else rows

    def _bucket(self, width: int) -> int:
        return min(max(_power_of_two(width), _SMALLEST_BUCKET), self.max_tokens)

    def _width(self, fill: int) -> int:
        if self.bucketed:
            return self._bucket(fill)
        return fill if self.layout == SINGLE else max(fill, NARROWEST)

    def _pack(self, order: list[int], lengths: list[int]) -> list[list[int]]:
        """Longest first, each into the emptiest row, which leaves the rows nearly level."""
        target = min(max(lengths[order[0]], self.row_width), self.max_tokens)
        capacity = self._bucket(target) if self.bucketed else self.max_tokens
        count = math.ceil(sum(lengths) / (capacity if self.bucketed else target))
        heap: list[tuple[int, list[int]]] = [(0, []) for _ in range(count)]
        for index in order:
            fill, row = heap[0]
            if fill + lengths[index] <= capacity:
                row.append(index)
                heapq.heapreplace(heap, (fill + lengths[index], row))
            else:
                heapq.heappush(heap, (lengths[index], [index]))
        return [row for _, row in sorted(heap, reverse=True) if row]
