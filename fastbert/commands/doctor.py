"""`fastbert doctor`: what this machine has, and whether the kernels are right on it."""

from dataclasses import dataclass

from fastbert.errors import InputError, first_line, require


@dataclass(kw_only=True)
class Settings:
    """Show versions, the device and the backend, and check each kernel against its PyTorch reference."""


def say(name: str, text: object) -> None:
    print(f"{name:19}{text}", flush=True)


def run(settings: Settings) -> None:
    import torch

    from fastbert import machine
    from fastbert_kernels.backend import backend_for

    device = machine.default_device()
    try:
        backend = backend_for(device)
    except ValueError as error:
        raise InputError(str(error)) from error
    for name, text in (machine.versions() | {"device": machine.device_name(device), "backend": backend}).items():
        say(name, text)
    if backend != "triton":
        say("kernels", "not checked: " + ("FASTBERT_BACKEND is torch" if device.type == "cuda" else "there is no GPU"))
        return

    from fastbert.kernel_checks import KernelChecks, as_exact_as_pytorch

    # With no GPU only Triton's interpreter can run them, which is slow, and wrong in bf16.
    checks = KernelChecks(device, torch.float32, width=64)
    if device.type == "cuda":
        native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        checks = KernelChecks(device, torch.bfloat16 if native_bf16 else torch.float16, width=768)
    say("precision", str(checks.dtype).removeprefix("torch."))
    failed = []
    for name, check in checks.all().items():
        torch.manual_seed(0)
        try:
            errors = check()
            passed = as_exact_as_pytorch(errors)
            ours, theirs = torch.tensor(errors).amax(0).tolist()
            detail = f"relative error {ours:.1e}" + (f", PyTorch's {theirs:.1e}" if theirs else "")
        except Exception as error:
            passed, detail = False, first_line(error)
        say(name, f"{'ok' if passed else 'FAILED'}: {detail}")
        failed += [] if passed else [name]
    require(not failed, f"kernels failed on this machine ({', '.join(failed)}): FASTBERT_BACKEND=torch avoids them")
