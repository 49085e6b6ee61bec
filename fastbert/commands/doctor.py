"""`fastbert doctor`: what this machine has, and whether the kernels are right on it."""

from dataclasses import dataclass

from fastbert.errors import InputError, require


@dataclass(kw_only=True)
class Settings:
    """Show versions, the device and the backend, and check each kernel against its PyTorch reference."""


def say(name: str, text: object) -> None:
    print(f"{name:19}{text}", flush=True)


def run(settings: Settings) -> None:
    import torch

    from fastbert.device import checks, machine
    from fastbert.device.work import LayerShape, Work
    from fastbert_kernels.backend import backend_for

    device = machine.default_device()
    try:
        backend = backend_for(device)
    except ValueError as error:
        raise InputError(str(error)) from error
    for name, text in (machine.versions() | {"device": machine.device_name(device), "backend": backend}).items():
        say(name, text)
    if backend != "triton":
        say("kernels", "not checked: " + ("this GPU runs PyTorch's" if device.type == "cuda" else "there is no GPU"))
        return

    # With no GPU only Triton's interpreter can run them, which is slow, and wrong in bf16.
    work = Work(
        device, torch.float32, shape=LayerShape(64, 1, 256), embedding=64, vocabulary=322, tokens=64, longest=140
    )
    if device.type == "cuda":
        work = Work(
            device, torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        )
    say("precision", str(work.dtype).removeprefix("torch."))
    failed = []
    for name, (passed, detail) in checks.verdicts(work._replace(optimizers=("adamw", "lamb"))):
        say(name, f"{'ok' if passed else 'FAILED'}: {detail}")
        failed += [] if passed else [name]
    require(not failed, f"kernels failed on this machine ({', '.join(failed)}): FASTBERT_BACKEND=torch avoids them")
