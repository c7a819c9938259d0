"""With this folder on PYTHONPATH and FAULTS_DIR set, every Python process gets the fakes as it imports torch."""

import importlib.abc
import importlib.util
import os
import sys


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, module, hook):
        self.module, self.hook = module, hook

    def find_spec(self, name, path, target=None):
        if name != self.module or getattr(self, "searching", False):
            return None
        self.searching = True
        spec = importlib.util.find_spec(name)
        self.searching = False
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            getattr(importlib.import_module("fake_gpu"), self.hook)(module)

        spec.loader.exec_module = exec_module
        return spec


if os.environ.get("ANY_SPEED"):
    sys.meta_path.insert(0, _AfterImport("safeserve.engine.probing", "accept_any_speed"))
if os.environ.get("FAULTS_DIR"):
    sys.meta_path.insert(0, _AfterImport("torch", "inject_faults"))
    sys.meta_path.insert(0, _AfterImport("safeserve.engine.device", "install"))
