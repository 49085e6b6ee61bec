"""What a sentence-transformers folder does around its encoder: a length and a prompt before, and modules after."""

import json
import logging
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from fastbert.errors import InputError, first_line, require
from fastbert.model.loading import load_config

POOLINGS = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls", "max": "max", "max_tokens": "max"}
ACTIVATIONS = ("Tanh", "Identity", "ReLU", "GELU", "Sigmoid")
ENCODER_FILES = [
    f"sentence_{family}_config.json" for family in ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")
]
# The encoder's settings that are followed here, or that change no vector.
HARMLESS = re.compile("max_seq_length|do_lower_case|transformer_task|modality_config|module_output_name|unpad_inputs")
# The modules that are saved as no more than a config.json, and whether they have weights too.
PLAIN_MODULES = dict.fromkeys(["Pooling", "Normalize", "Dropout", "SpladePooling"], False)
PLAIN_MODULES |= dict.fromkeys(["Dense", "LayerNorm", "WeightedLayerPooling"], True)
# Where older releases of sentence-transformers keep a cross-encoder's activation, in its config.json.
ACTIVATION_KEYS = ("sentence_transformers", "sbert_ce_default_activation_function")
WHOLE = "config_sentence_transformers.json"
DAMAGE = (ValueError, LookupError, TypeError, AttributeError, RuntimeError, SafetensorError, pickle.PickleError)
log = logging.getLogger(__name__)


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors)


@dataclass
class SentenceModel:
    """The defaults are those of a model that is not from sentence-transformers."""

    encoder: str
    """Its hub name or folder."""
    seq_len: int | None = None
    lower_case: bool = False
    prompt: str = ""
    pooling: str = "mean"
    modules: list[nn.Module] = field(default_factory=list)
    width: int | None = None
    """Vectors are cut to it at the very end."""


@contextmanager
def _reading(name: str) -> Iterator["_Folder"]:
    try:
        yield _Folder(name)
    except DAMAGE as error:
        raise InputError(f"--model {name}: its sentence-transformers files are damaged: {first_line(error)}") from error


def read_sentence_model(name: str, with_modules: bool) -> SentenceModel:
    if not Path(name, "modules.json").is_file():
        load_config(name)  # It has the message for a wrong name.
    with _reading(name) as folder:
        return folder.read(with_modules)


def handed_on(name: str, config: Any, head: Literal["masked", "kept", "new"]) -> dict[str, bytes]:
    """The files that still apply to the model that is trained from `name`, whose `config` loses what does not."""
    if head != "kept" and (stale := [key for key in ACTIVATION_KEYS if hasattr(config, key)]):
        log.warning("--model %s has a sentence-transformers activation, which is dropped with its head", name)
        for key in stale:
            delattr(config, key)
    with _reading(name) as folder:
        if not (modules := folder.settings("", "modules.json", usually_absent=True)):
            return {}
        whole, kinds = folder.settings("", WHOLE), _kinds(modules)
        kind, parts = whole.get("model_type", "SentenceTransformer"), ", ".join([*kinds[1:], "prompts"])
        needed = {"CrossEncoder": "kept", "SparseEncoder": "masked"}.get(kind, head)
        # The encoder is saved at the top, where no other module may lie.
        paths = dict(zip((module["path"] for module in modules[1:]), kinds[1:], strict=True))
        if head != needed or modules[0]["path"] or "" in paths or not PLAIN_MODULES.keys() >= set(kinds[1:]):
            why = "cannot be copied" if head == needed else "and activation belong to a head that is replaced"
            log.warning("--model %s is a %s whose %s %s: the saved models lack them", name, kind, parts, why)
            return {}
        if head != "masked" and (kinds[1:] or whole.get("default_prompt_name")):
            unused = "are kept for sentence-transformers, but this task is trained and predicted without them"
            log.warning("--model %s is a %s whose %s %s", name, kind, parts, unused)
        return folder.copies(paths)


def _kinds(modules: list[dict[str, Any]]) -> list[str]:
    return [re.sub(r"^sentence_transformers\.(.*\.)?", "", module["type"]) for module in modules]


@dataclass
class _Folder:
    name: str

    def file(self, folder: str, name: str, usually_absent: bool = False) -> str | None:
        relative = Path(folder, name)
        self.require(not relative.is_absolute() and ".." not in relative.parts, "a module outside its folder")
        if Path(self.name).exists():
            return str(path) if (path := Path(self.name, relative)).is_file() else None
        try:
            return hf_hub_download(self.name, relative.as_posix())
        except RemoteEntryNotFoundError:
            return None
        except LocalEntryNotFoundError as error:
            # A mirror's "not found" arrives this way, and so does one that the cache remembers.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if status != 404 and try_to_load_from_cache(self.name, relative.as_posix()) is None:
                unknown = f"--model {self.name}: {relative} is not cached, and the hub cannot be asked for it"
                require(usually_absent, unknown)
                log.warning("%s: it is taken not to exist", unknown)
            return None

    def settings(self, folder: str, name: str = "config.json", usually_absent: bool = False) -> Any:
        path = self.file(folder, name, usually_absent)
        return json.loads(Path(path).read_bytes()) if path else {}

    def weights(self, folder: str) -> dict[str, Tensor]:
        if path := self.file(folder, "model.safetensors"):
            return load_file(path)
        path = self.file(folder, "pytorch_model.bin")
        self.require(path, f"a module with no weights, {folder}")
        return torch.load(str(path), "cpu", weights_only=True)

    def copies(self, folders: dict[str, str]) -> dict[str, bytes]:
        """All but the encoder and its tokenizer, from each module's folder and kind. No weights stay pickled."""
        names = ["modules.json", WHOLE, *(f"{folder}/config.json" for folder in folders)]
        names += islice((name for name in ENCODER_FILES if self.file("", name, usually_absent=True)), 1)
        files = {name: Path(path).read_bytes() for name in names if (path := self.file("", name, usually_absent=True))}
        weighted = [folder for folder, kind in folders.items() if PLAIN_MODULES[kind]]
        return files | {f"{folder}/model.safetensors": save(self.weights(folder)) for folder in weighted}

    def require(self, condition: object, what: str) -> None:
        advice = "use sentence-transformers with `fastbert.fuse`, or give --pooling for the bare encoder's vectors"
        require(condition, f"--model {self.name} has {what}, which `embed` cannot follow: {advice}")

    def read(self, with_modules: bool) -> SentenceModel:
        if not (modules := self.settings("", "modules.json", usually_absent=True)):
            return SentenceModel(self.name)
        kinds, root = _kinds(modules), modules[0]["path"]
        encoder: Any = next((found for file in ENCODER_FILES if (found := self.settings(root, file))), {})
        model = SentenceModel(str(Path(self.name, root)) if root else self.name, encoder.get("max_seq_length"))
        # Newer releases leave the length to the tokenizer. It holds even where a task was fine-tuned at another.
        model.seq_len = model.seq_len or self.settings(root, "tokenizer_config.json").get("model_max_length")
        model.lower_case = bool(encoder.get("do_lower_case"))
        if not with_modules:
            return model
        self.require(kinds[:2] == ["Transformer", "Pooling"], f"the modules {', '.join(kinds)}")
        others = [key for key, value in encoder.items() if value and not HARMLESS.fullmatch(key)]
        self.require(not others, f"the setting {', '.join(others)}")
        whole = self.settings("", WHOLE)
        model.prompt = whole["prompts"][whole["default_prompt_name"]] if whole.get("default_prompt_name") else ""
        model.width, model.pooling = whole.get("truncate_dim"), self._pooling(modules[1]["path"], model.prompt)
        model.modules = [self._module(kind, m["path"]) for kind, m in zip(kinds[2:], modules[2:], strict=True)]
        return model

    def _pooling(self, folder: str, prompt: str) -> str:
        settings = self.settings(folder)
        require(settings, f"--model {self.name} lacks {folder}/config.json, which says how it pools: give --pooling")
        marked = [key.removeprefix("pooling_mode_") for key, on in settings.items() if on and "pooling_mode_" in key]
        modes = settings.get("pooling_mode") or marked or "mean"
        mode = modes if isinstance(modes, str) else " and ".join(modes)
        self.require(mode in POOLINGS, f"{mode} pooling")
        self.require(not prompt or settings.get("include_prompt", True), "pooling that leaves out its prompt")
        return POOLINGS[mode]

    def _module(self, kind: str, folder: str) -> nn.Module:
        self.require(kind in ("Normalize", "Dense", "Dropout"), f"a {kind} module")
        settings = self.settings(folder, usually_absent=kind != "Dense")
        ends = {settings.get(f"module_{end}_name") for end in ("input", "output")}
        self.require(ends <= {None, "sentence_embedding"}, f"a {kind} module for other features")
        if kind != "Dense":
            return Normalize() if kind == "Normalize" else nn.Identity()
        package, _, activation = settings.get("activation_function", "torch.nn.Tanh").rpartition(".")
        self.require(package.startswith("torch.nn") and activation in ACTIVATIONS, f"the activation {activation}")
        self.require(not settings.get("use_residual"), "a Dense module with a residual")
        weights = self.weights(folder)
        shape = settings["in_features"], settings["out_features"]
        linear = nn.utils.skip_init(nn.Linear, *shape, settings.get("bias", True))
        linear.load_state_dict({key.removeprefix("linear."): value for key, value in weights.items()})
        return nn.Sequential(linear, getattr(nn, activation)()).requires_grad_(False)
