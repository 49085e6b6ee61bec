"""Builds the device for the torch and Triton of this Python, and the PTX executor, once, in the user's cache folder."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).resolve().parent
# These are replaced whole. cuDNN, cuSOLVER, cuFFT and NVRTC are left as they are.
REPLACED = re.compile(r"(?:__cuda|cuda|cu|cublas|nccl)[A-Z]\w*")
# Calls that only set up or tear down, and whose results nothing but another such call reads.
HARMLESS = re.compile(
    r"""
      __cuda(Register|Unregister|GetKernel|InitModule).*
    | cuda(StreamDestroy|GraphDestroy|FuncSetAttribute|Profiler.*|UserObject.*|GraphRetainUserObject)
    | cu(Init|CtxSetCurrent|Ctx[GS]etLimit|DevicePrimaryCtxRetain|FuncSet.*|ModuleUnload|Logs.*)
    | cublas(Lt.*|Destroy_v2|[GS]et(MathMode|PointerMode_v2|Workspace_v2|SmCountTarget))
    | nccl(Group(Start|End)|Comm(Abort|Destroy|Register|Deregister))
    """,
    re.VERBOSE,
)


class BuildError(Exception):
    pass


def package_folder(name: str) -> Path | None:
    """Found without importing the package, which would take seconds."""
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def include_folders(triton: Path | None) -> list[Path]:
    """The runtime's wheel lacks the compiler's crt/ headers, which Triton happens to carry."""
    candidates = [folder for entry in sys.path for folder in sorted(Path(entry).glob("nvidia/*/include"))]
    if "CUDA_HOME" in os.environ:
        candidates.append(Path(os.environ["CUDA_HOME"], "include"))
    spare = [triton / "backends/nvidia/include"] if triton else []
    folders = []
    for header, places in ("cuda_runtime_api.h", candidates), ("crt/host_defines.h", candidates + spare):
        folder = next((place for place in places if (place / header).exists()), None)
        if not folder:
            raise BuildError(f"no wheel of {sys.executable} has {header}: set CUDA_HOME to a CUDA 13 toolkit")
        folders.append(folder)
    return folders


def tool_output(*command: str | Path) -> str:
    if not shutil.which(command[0]):
        raise BuildError(f"{command[0]} is not installed")
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise BuildError(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout


def wanted_symbols(libraries: list[Path], launchers: list[Path]) -> set[str]:
    """What torch's libraries import, what c10 looks up by name, and what Triton's launcher will once it is compiled."""
    imported = re.findall(r" [Uw] (\w+)", tool_output("nm", "--dynamic", "--undefined-only", *libraries))
    files = [*launchers, *(library for library in libraries if library.name == "libc10_cuda.so")]
    mentioned = [name.decode() for file in files for name in re.findall(rb"\bcu[A-Z]\w+", file.read_bytes())]
    return {name for name in imported + mentioned if REPLACED.fullmatch(name)}


def fallback(symbol: str) -> str:
    """A weak definition, which gives way to one in library/. A call that nobody has thought about must fail."""
    if HARMLESS.fullmatch(symbol):
        result = "0"
    elif symbol.startswith("cublas"):
        result = "launch_cublas()"
    else:
        result = f'unsupported("{symbol}")'
    return f"__attribute__((weak)) int {symbol}(void) {{ return {result}; }}\n"


def compile_library(folder: Path, includes: list[Path], symbols: set[str]) -> None:
    declarations = "int launch_cublas(void), unsupported(const char *call);\n"
    (folder / "fallbacks.c").write_text(declarations + "".join(map(fallback, sorted(symbols))))
    sources = [*sorted(HERE.glob("library/*.c")), folder / "fallbacks.c"]
    flags = ["-O2", "-g", "-shared", "-fPIC", "-pthread", *(f"-isystem{include}" for include in includes)]
    # Under the driver's name, it also answers those who load the driver by hand.
    tool_output("gcc", *flags, *sources, "-ldl", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1")
    (folder / "libcuda.so").symlink_to("libcuda.so.1")


def cached(inputs: object, sources: str, make: Callable[[Path], object]) -> Path:
    """The folder that `make` filled from these inputs, and from the sources that match this pattern."""
    texts = [source.read_bytes() for source in [HERE / "build.py", *sorted(HERE.glob(sources))]]
    key = hashlib.sha256(repr((inputs, texts)).encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "null-gpu"
    if re.search(r"[ :]", str(cache)):
        raise BuildError(f"LD_PRELOAD cannot take the space or colon in {cache}: set XDG_CACHE_HOME")
    folder = cache / key
    if folder.exists():
        return folder

    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        draft = Path(scratch, key)
        draft.mkdir()
        make(draft)
        try:
            draft.rename(folder)
        except OSError:
            # Another run may have finished the same build first.
            if not folder.exists():
                raise
    return folder


def device() -> Path:
    """The folder that holds libcuda.so.1."""
    torch, triton = package_folder("torch"), package_folder("triton")
    if not torch or not (torch / "lib/libtorch_cuda.so").exists():
        raise BuildError(f"{sys.executable} has no CUDA build of torch: activate an environment that has one")
    libraries = sorted(torch.glob("lib/*.so"))
    launchers = sorted(triton.glob("backends/nvidia/driver.*")) if triton else []
    includes = include_folders(triton)
    installed = [(path, path.stat().st_mtime_ns) for path in libraries + launchers + includes]
    return cached(
        installed, "library/*", lambda folder: compile_library(folder, includes, wanted_symbols(libraries, launchers))
    )


def executor() -> Path:
    """The library that executes PTX, for this processor. It rounds each operation as the PTX says, and fuses none."""
    flags = ["-std=c++20", "-O3", "-march=native", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off"]
    flags += ["-fno-math-errno", "-fno-trapping-math", "-fno-semantic-interposition", "-shared", "-fPIC", "-pthread"]
    command = ["g++", *flags, *sorted(HERE.glob("executor/*.cc")), "-o"]
    inputs = tool_output("gcc", "-march=native", "-Q", "--help=target"), (HERE / "library/tensor_map.h").read_bytes()
    return cached(inputs, "executor/*", lambda folder: tool_output(*command, folder / "executor.so")) / "executor.so"
