"""Makes Triton's interpreter exact in bf16, and quicker."""

from triton.runtime import interpreter

from tests.null_gpu.python import exact_bf16


def install():
    exact_bf16.install()
    patch_the_language_once_a_launch()


def patch_the_language_once_a_launch():
    """It does so again for every call of a device function, which is most of its time."""
    patch, execute, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = lambda *args, **kwargs: patched.clear() or execute(*args, **kwargs)
