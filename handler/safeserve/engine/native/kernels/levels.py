"""The kinds of CPU that the C files in this folder are built for, and where each library lies.

The package's build reads this file before anything is installed, so it imports only the standard library.
"""

import functools
import hashlib
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parent
SOURCES = sorted(FOLDER.glob("*.[ch]"))
# The sources choose their own vectors and unrolling. clang's slow the short loops of attention by a tenth.
_FLAGS = (
    "-s -O2 -ffp-contract=fast -fno-math-errno -fomit-frame-pointer -fno-unroll-loops -fno-vectorize -fno-slp-vectorize"
    " -shared -fPIC -Wl,-Bsymbolic"
)
_OLDEST_GLIBC = "2.17"


class Level(NamedTuple):
    name: str
    needs: str  # the architecture, and then flags in /proc/cpuinfo
    options: str  # for the compiler

    @property
    def arguments(self) -> list[str]:
        """For `zig cc`."""
        return f"-target {self.needs.split()[0]}-linux-gnu.{_OLDEST_GLIBC} {_FLAGS} {self.options}".split()

    @property
    def library(self) -> Path:
        """Its name changes with the sources, so that a checkout never loads a build of older ones."""
        digest = hashlib.sha256(_source_bytes() + " ".join(self.arguments).encode()).hexdigest()
        return FOLDER / f"{self.name}.{digest[:12]}.so"


@functools.cache
def _source_bytes() -> bytes:
    return b"".join(path.read_bytes() for path in SOURCES)


def _on_amd(level: Level) -> Level:
    """Only AMD's cores have SSE4A, and linear.c reads memory in another way on them."""
    return Level(f"{level.name}-amd", f"{level.needs} sse4a", f"{level.options} -msse4a")


_AVX2 = Level("avx2", "x86_64 avx2 fma", "-mavx2 -mfma")
_AVX512 = Level(
    "avx512", f"{_AVX2.needs} avx512f avx512bw avx512vl", f"{_AVX2.options} -mavx512f -mavx512bw -mavx512vl"
)
_VNNI = Level("avx512-vnni", f"{_AVX512.needs} avx512_vnni", f"{_AVX512.options} -mavx512vnni")
_VNNI_256 = Level("avx-vnni", f"{_AVX2.needs} avx_vnni", f"{_AVX2.options} -mavxvnni")
_AMX = Level("amx", f"{_VNNI.needs} amx_tile amx_int8", f"{_VNNI.options} -mamx-tile -mamx-int8")
NEON = Level("neon", "aarch64 asimddp", "-mcpu=generic+v8_2a+dotprod")
_I8MM = Level("i8mm", f"{NEON.needs} i8mm", f"{NEON.options}+i8mm")
LEVELS = (_AMX, _on_amd(_VNNI), _VNNI, _AVX512, _VNNI_256, _on_amd(_AVX2), _AVX2, _I8MM, NEON)  # best first


def runnable(cpu_flags: list[str]) -> list[Level]:
    return [level for level in LEVELS if set(level.needs.split()) <= set(cpu_flags)]
