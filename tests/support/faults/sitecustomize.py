"""With this folder on PYTHONPATH, the variables at the end of this file change every Python process as it imports."""

import atexit
import gc
import importlib.abc
import importlib.util
import os
import sys
import time
import types


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, module, hook):
        self.module, self.hook = module, hook

    def find_spec(self, name, path, target=None):
        if name != self.module or getattr(self, "searching", False):
            return None
        self.searching = True
        spec = importlib.util.find_spec(name)
        self.searching = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            self.hook(module)

        spec.loader.exec_module = exec_module
        return spec


def _accept_any_speed(racing):
    """On a tiny model a right mode may well be no faster than eager, and a test still has to see it serve."""
    racing._WORTH_SWITCHING = 0


def _show_a_gpu(native_startup):
    """It asks the driver, since it has no torch."""
    native_startup.driver = types.SimpleNamespace(gpus=lambda: ["Fake T4"])


def _hold(loading):
    """The kernels do not load for as long as the file exists."""
    load = loading.load_kernels

    def when_released(library):
        while os.path.exists(os.environ["HOLD_NATIVE"]):  # noqa: PTH110
            time.sleep(0.02)
        return load(library)

    loading.load_kernels = when_released


def _collect_rarely(_):
    """Looking for garbage takes half of the time of a process that imports transformers and ends."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def _fake_gpu():
    return importlib.import_module("fake_gpu")


def _record_compiled_code(torch_compat):
    _fake_gpu().let_graphs_record_compiled_code(torch_compat)


if os.environ.get("QUICK_IMPORTS"):
    sys.meta_path.insert(0, _AfterImport("torch", _collect_rarely))
if os.environ.get("ANY_SPEED"):
    sys.meta_path.insert(0, _AfterImport("safeserve.engine.stock.racing", _accept_any_speed))
if os.environ.get("HOLD_NATIVE"):
    sys.meta_path.insert(0, _AfterImport("safeserve.engine.native.loading", _hold))
if os.environ.get("FAULTS_DIR"):
    sys.meta_path.insert(0, _AfterImport("torch", lambda module: _fake_gpu().inject_faults(module)))
    sys.meta_path.insert(0, _AfterImport("safeserve.engine.device", lambda module: _fake_gpu().install(module)))
    sys.meta_path.insert(0, _AfterImport("safeserve.engine.native.startup", _show_a_gpu))
    sys.meta_path.insert(0, _AfterImport("safeserve.engine.stock.torch_compat", _record_compiled_code))
