"""What happens at a launch of a `@triton.jit` kernel: the real compiler and launcher first, then the interpreter.

The hook is in the compiled kernel's launcher, so it also sees a program that keeps that and calls it directly.
torch may be half imported, or not at all, when Triton is: hence the imports inside functions.
"""

import functools
import threading

from triton.runtime.jit import JITFunction, mangle_type

from nullgpu import library

# The interpreter rewires triton.language for the whole process while it runs, which would derail the compiler.
_one_at_a_time = threading.RLock()


def tensors_in(arguments: dict) -> list:
    """Each with its argument's name, be it inside a tuple or a tensor descriptor."""
    from torch.utils._pytree import tree_leaves

    leaves = [(name, getattr(leaf, "base", leaf)) for name, value in arguments.items() for leaf in tree_leaves(value)]
    return [(name, leaf) for name, leaf in leaves if hasattr(leaf, "data_ptr")]


def compute(kernel: JITFunction, grid: tuple, arguments: dict) -> None:
    from nullgpu import graphs, interpreter

    with _one_at_a_time:
        launch = interpreter.Launch(kernel, grid, arguments)

    def work() -> None:
        with _one_at_a_time:
            launch.run()

    if recording := graphs.recording():
        recording.add(work, [tensor.data_ptr() for _, tensor in tensors_in(arguments)])
    else:
        work()


def after_launch(kernel: JITFunction, grid: tuple, arguments: dict) -> None:
    if library.RACES:
        from nullgpu import races

        races.declare_launch(kernel, tensors_in(arguments))
    if library.VALUES:
        compute(kernel, grid, arguments)


def check_specialization(source, arguments: dict) -> None:
    """A compiled kernel takes these on trust, while the interpreter would be right whatever they are."""
    for index, (name, value) in enumerate(arguments.items()):
        kind, is_tensor = source.signature[name], hasattr(value, "data_ptr")
        if isinstance(value, tuple):
            continue
        if (index,) in source.constants:
            holds = not is_tensor and source.constants[index,] == value
        elif is_tensor:
            holds = mangle_type(value) == kind.replace("*k", "*")
        else:
            holds = kind != "i32" or (isinstance(value, int) and -(2**31) <= value < 2**31)
        if ["tt.divisibility", 16] in source.attrs.get((index,), []):
            holds = holds and (value.data_ptr() if is_tensor else value) % 16 == 0
        if not holds:
            raise RuntimeError(f"null GPU: this {source.name} was compiled for another kind of {name}")


def hook_the_launcher() -> None:
    from triton.backends.nvidia.driver import CudaLauncher

    create, launch, compile_kernel = CudaLauncher.__init__, CudaLauncher.__call__, JITFunction._do_compile

    def create_with_source(launcher, source, metadata):
        create(launcher, source, metadata)
        launcher.source = source

    def launch_and_compute(launcher, *args):
        with library.computed_in_python():
            launch(launcher, *args)
        # The grid, the stream, the function, two records and two hooks come before the kernel's own arguments.
        arguments = dict(zip(launcher.source.fn.arg_names, args[9:], strict=True))
        check_specialization(launcher.source, arguments)
        after_launch(launcher.source.fn, args[:3], arguments)

    @functools.wraps(compile_kernel)
    def compile_alone(*args, **kwargs):
        with _one_at_a_time:
            return compile_kernel(*args, **kwargs)

    CudaLauncher.__init__, CudaLauncher.__call__ = create_with_source, launch_and_compute
    JITFunction._do_compile = compile_alone


def skip_the_compiler() -> None:
    compile_and_launch = JITFunction.run

    def run(kernel, *args, grid, warmup, **kwargs):
        import torch

        if warmup:
            with _one_at_a_time:
                return compile_and_launch(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        with library.computed_in_python():
            if error := library.launch(torch.cuda.current_stream().cuda_stream):
                raise RuntimeError(library.error_text(error).decode())
        bound = kernel.signature.bind(*args, **{name: kwargs[name] for name in kernel.arg_names if name in kwargs})
        bound.apply_defaults()
        arguments = dict(bound.arguments)
        after_launch(kernel, grid(arguments) if callable(grid) else grid, arguments)

    JITFunction.run = run


def install() -> None:
    (hook_the_launcher if library.COMPILE else skip_the_compiler)()
