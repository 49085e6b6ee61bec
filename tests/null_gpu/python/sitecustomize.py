"""Every Python under run.py imports this at its start. It hooks torch and Triton if and when they are imported."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys


class AfterImport:
    """An import finder that calls `install()` of some of our modules once `package` has been imported."""

    def __init__(self, package, modules):
        self.package, self.modules, self.searching = package, modules, False

    def find_spec(self, name, path=None, target=None):
        if name != self.package or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_install(module):
                execute(module)
                for ours in self.modules:
                    importlib.import_module(f"nullgpu.{ours}").install()

            spec.loader.exec_module = execute_and_install
        return spec


def run_the_hidden_sitecustomize():
    others = [entry for entry in sys.path if not os.path.isdir(os.path.join(entry, "nullgpu"))]
    if spec := importlib.machinery.PathFinder.find_spec("sitecustomize", others):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def hook():
    values, races, compiles = (os.environ.get(f"NULLGPU_{name}") == "1" for name in ("VALUES", "RACES", "COMPILE"))
    # The sanitizer comes last, so that it sees the program's ops and not our arithmetic.
    wanted = {"backends": True, "values": values, "graphs": values, "races": races}
    sys.meta_path.insert(0, AfterImport("torch", [module for module in wanted if wanted[module]]))
    if values or races or not compiles:
        sys.meta_path.insert(0, AfterImport("triton", ["kernels", *["compiled"] * values]))


# A child may have been given our PYTHONPATH without the library.
if "libcuda.so.1" in os.environ.get("LD_PRELOAD", ""):
    hook()
run_the_hidden_sitecustomize()
