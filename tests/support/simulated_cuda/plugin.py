"""Run the tests that need a GPU on a simulated one: pytest -p tests.support.simulated_cuda.plugin

It finds tensors on the wrong device or in the wrong precision, and places where the host would wait. It knows
nothing of kernels, memory, NCCL or bitsandbytes. It rests on private parts of one build of torch, and on any
other the tests are skipped, as they are without a GPU.
"""

import ctypes
import os
import shutil
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

RELEASE = "2.13"
_TORCH = Path(find_spec("torch").origin).parent
_SOURCE = Path(__file__).with_name("guard.cpp")


def _is_possible():
    its_build = any(_TORCH.parent.glob(f"torch-{RELEASE}.*")) and not any(_TORCH.glob("lib/*torch_cuda*"))
    return sys.platform == "linux" and its_build and shutil.which("c++")


def _load_the_guard():
    """Before torch is imported, which looks for it once."""
    built = Path(sys.prefix, f"simulated_cuda_{RELEASE}.so")
    if not built.exists() or built.stat().st_mtime < _SOURCE.stat().st_mtime:
        linking = [f"-L{_TORCH}/lib", f"-Wl,-rpath,{_TORCH}/lib", "-lc10", "-ltorch_cpu"]
        compiling = ["-std=c++20", "-shared", "-fPIC", f"-I{_TORCH}/include"]
        subprocess.run(["c++", *compiling, _SOURCE, "-o", built, *linking], check=True)
    ctypes.CDLL(_TORCH / "lib" / "libtorch_global_deps.so", os.RTLD_GLOBAL)
    ctypes.CDLL(built)


if POSSIBLE := _is_possible():
    _load_the_guard()


def pytest_report_header():
    needs = f"needs Linux, a C++ compiler and the CPU build of torch {RELEASE}"
    return f"CUDA device: {'simulated' if POSSIBLE else f'none, since the simulated one {needs}'}"


@pytest.hookimpl(trylast=True)
def pytest_collection_finish():
    """Late, since some libraries load GPU code of their own if they see a GPU on import."""
    if POSSIBLE:
        for library in ("peft", "bitsandbytes"):
            import_module(library)
        import_module("tests.support.simulated_cuda.device").install()
