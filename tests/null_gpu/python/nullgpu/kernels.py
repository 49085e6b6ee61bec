"""What happens at a launch of a `@triton.jit` kernel: the real compiler and launcher first, then its values.

The hook is in the compiled kernel's launcher, so it also sees a program that keeps that and calls it directly.
torch may be half imported, or not at all, when Triton is: hence the imports inside functions.
"""

from triton.runtime.jit import JITFunction

from nullgpu import library


def tensors_in(arguments: dict) -> list:
    """Each with its argument's name, be it inside a tuple or a tensor descriptor."""
    from torch.utils._pytree import tree_leaves

    leaves = [(name, getattr(leaf, "base", leaf)) for name, value in arguments.items() for leaf in tree_leaves(value)]
    return [(name, leaf) for name, leaf in leaves if hasattr(leaf, "data_ptr")]


def after_launch(kernel: JITFunction, grid: tuple, arguments: dict) -> None:
    if library.RACES:
        from nullgpu import races

        races.declare_launch(kernel, tensors_in(arguments))
    if library.VALUES:
        from nullgpu import compiled

        compiled.compute(grid, tensors_in(arguments))


def hook_the_launcher() -> None:
    from triton.backends.nvidia.driver import CudaLauncher

    create, launch = CudaLauncher.__init__, CudaLauncher.__call__

    def create_with_source(launcher, source, metadata):
        create(launcher, source, metadata)
        launcher.source = source

    def launch_and_compute(launcher, *args):
        with library.computed_in_python():
            launch(launcher, *args)
        # The grid, the stream, the function, two records and two hooks come before the kernel's own arguments.
        arguments = dict(zip(launcher.source.fn.arg_names, args[9:], strict=True))
        after_launch(launcher.source.fn, args[:3], arguments)

    CudaLauncher.__init__, CudaLauncher.__call__ = create_with_source, launch_and_compute


def skip_the_compiler() -> None:
    compile_and_launch = JITFunction.run

    def run(kernel, *args, grid, warmup, **kwargs):
        import torch

        if warmup:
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
