"""NVIDIA's driver libraries as a few lines of C, and real kernels built without a GPU."""

import json
import os
import re
import struct
import subprocess

from paths import ROOT

_DRIVER = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { *handle = index; return 0; }
int nvmlDeviceGetName(long handle, char *name, unsigned size) { strcpy(name, handle ? "Fake" : "Hidden"); return 0; }
int nvmlDeviceGetCudaComputeCapability(long handle, int *major, int *minor) {
  *major = handle * SM / 10; *minor = SM % 10; return 0;
}
int nvmlDeviceGetComputeMode(long handle, int *mode) { *mode = getenv("EXCLUSIVE") ? 3 : 0; return 0; }
int nvmlDeviceGetMemoryInfo(long handle, unsigned long long *memory) { /* from the file free-0 or free-1 */
  char path[4096];
  snprintf(path, sizeof path, "%s/free-%ld", getenv("FAULTS_DIR") ?: "", handle);
  FILE *file = fopen(path, "r");
  memory[0] = memory[1] = 16e9;
  if (file) { fscanf(file, "%llu", memory + 1); fclose(file); }
  return 0;
}
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, VERSION); return 0; }
int cuDeviceGetCount(int *count) { return 3; /* not initialised */ }
int cuDriverGetVersion(int *version) { *version = CUDA; return 0; }
"""
_REPAIR = """
import json, pathlib
from safeserve.diagnostics import driver, rules, stack
print(json.dumps(rules.repair(stack.read(driver.gpus()[0], (), pathlib.Path(), None))))
"""
_KERNEL = """
import pathlib, sys, types
import triton, triton.language as tl

@triton.jit
def kernel(x):
    tl.store(x + tl.arange(0, 128), 1.0)

if triton.__version__ < "3":  # It wants a GPU only for the launcher.
    from triton.compiler import compiler
    compiler.make_stub = lambda *_: None
    compiler.CompiledKernel = lambda *parts: types.SimpleNamespace(asm=parts[-1])
    built = triton.compile(kernel, signature={0: "*fp32"}, constants={}, cc=int(sys.argv[1]))
else:
    from triton.backends.compiler import GPUTarget
    source = triton.compiler.ASTSource(kernel, {"x": "*fp32"}, {})
    built = triton.compile(source, target=GPUTarget("cuda", int(sys.argv[1]), 32))
pathlib.Path("cubin").write_bytes(built.asm["cubin"])
"""


def fake_driver(folder, sm, version, cuda):
    """Returns the variables that put it in place, with the second of its two GPUs visible."""
    for name in ("libnvidia-ml.so.1", "libcuda.so.1"):
        command = ["gcc", "-shared", "-fPIC", f"-DSM={sm}", f'-DVERSION="{version}"', f"-DCUDA={cuda}", "-xc", "-"]
        subprocess.run([*command, "-o", folder / name], input=_DRIVER.encode(), check=True)
    return {"LD_LIBRARY_PATH": str(folder), "CUDA_VISIBLE_DEVICES": "1"}


def find_repair(python, env):
    return json.loads(subprocess.check_output([python, "-c", _REPAIR], env=os.environ | env, cwd=ROOT / "handler"))


def build_cubin(python, sm, folder, env):
    """The sm and the CUDA version that the cubin itself states."""
    folder.mkdir()
    (folder / "kernel.py").write_text(_KERNEL)
    env = os.environ | env | {"TRITON_CACHE_DIR": str(folder / "cache")}
    subprocess.run([python, "kernel.py", str(sm)], cwd=folder, env=env, check=True)
    cubin = (folder / "cubin").read_bytes()
    [toolkit], [flags] = struct.unpack_from("<I", cubin, 20), struct.unpack_from("<I", cubin, 48)
    if cubin[8] == 7:  # the older of two header layouts
        return flags & 0xFF, f"{toolkit // 10}.{toolkit % 10}"
    return flags >> 8 & 0xFF, re.search(rb"release (\d+\.\d+)", cubin)[1].decode()
