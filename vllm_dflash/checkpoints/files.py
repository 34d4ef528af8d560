"""Configs and weight headers, from a folder or the Hugging Face hub, without the weights."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm_dflash.checkpoints.drafter import Drafter, Shapes
from vllm_dflash.checkpoints.keys import UnknownLayout
from vllm_dflash.checkpoints.layouts import describe

_INDEX = "model.safetensors.index.json"
DATA = ["*.json", "*.safetensors", "mask_embedding.pt"]  # all of a drafter but its code
_NOT_WEIGHTS = ("training_args", "optimizer", "scheduler", "scaler", "mask_embedding")
_DTYPES = {"BF16": "bfloat16", "F16": "float16"}


class NotFetched(ValueError):
    """The hub did not give a drafter's files, so nothing is known against the drafter itself."""


class _NotOnHub(FileNotFoundError):
    pass


def read_drafter(model: str, revision: str | None = None) -> Drafter:
    """Raises a ValueError that says what is wrong with the checkpoint."""
    try:
        config = read_json(model, "config.json", revision)
        drafter = describe(config, read_shapes(model, revision))
    except (OSError, ValueError) as error:
        kind: type[ValueError] = UnknownLayout if isinstance(error, UnknownLayout) else ValueError
        kind = NotFetched if isinstance(error, _NotOnHub) else kind
        raise kind(f"Cannot use {model!r} as the drafter: {error}.") from error
    if drafter.weights == "checked" and any(Path(model).glob("._*.safetensors")):
        return replace(
            drafter, overrides=_header_facts(Path(model), config) | {**drafter.overrides}
        )
    return drafter


def read_json(model: str, name: str, revision: str | None = None) -> dict[str, Any]:
    path = locate(model, name, revision)
    try:
        # As strict as transformers, which reads the same file next.
        content = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{name} must hold a JSON object")
    return content


def read_shapes(model: str, revision: str | None = None) -> Shapes | None:
    """None if only a download would tell; empty for a folder with no weights."""
    if Path(model).is_dir():
        return _folder_shapes(Path(model))
    import huggingface_hub

    try:
        files = huggingface_hub.get_safetensors_metadata(model, revision=revision).files_metadata
    except Exception:  # no safetensors, or no hub: its clients raise errors of many kinds
        return _folder_shapes(locate(model, "config.json", revision).parent) or None
    return {n: tuple(t.shape) for file in files.values() for n, t in file.tensors.items()}


def read_weight_names(model: str, revision: str | None = None) -> list[str]:
    """From the index if there is one, which spares a request for each shard. Empty if unknown."""
    try:
        return list(_read_index(model, revision))
    except FileNotFoundError:
        return list(read_shapes(model, revision) or ())


def download(model: str, revision: str | None = None, cache_dir: str | None = None) -> None:
    """Fetches a drafter's data into the hub's cache, and none of its code."""
    import huggingface_hub

    try:
        folder = huggingface_hub.snapshot_download(
            model, revision=revision, cache_dir=cache_dir, allow_patterns=DATA
        )
    except Exception as error:
        raise NotFetched(f"Cannot download {model!r}: {_summary(error)}.") from error
    # With no hub, the call returns whatever part of the snapshot is cached.
    if not any(Path(folder).glob("*.safetensors")):
        raise NotFetched(f"Cannot download {model!r}: its weights are not in the cache.")


def downloaded(model: str, revision: str | None, cache_dir: str | None) -> str | None:
    """The folder of a drafter whose config and weights are in a cache. Never asks the hub."""
    import huggingface_hub

    for cache in dict.fromkeys((cache_dir, None)):
        config = huggingface_hub.try_to_load_from_cache(model, "config.json", cache, revision)
        if isinstance(config, str) and any(Path(config).parent.glob("*.safetensors")):
            return str(Path(config).parent)
    return None


def is_path(model: str) -> bool:
    """Rather than a name on a hub."""
    return model.startswith(("/", ".", "~")) or Path(model).exists()


def locate(model: str, name: str, revision: str | None) -> Path:
    if Path(model).is_dir():
        if not (Path(model) / name).is_file():
            raise FileNotFoundError(f"the folder has no {name}")
        return Path(model) / name
    if Path(model).exists():
        raise FileNotFoundError("it is a file; name the folder that holds config.json")
    if is_path(model):
        raise FileNotFoundError("there is no such folder")
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(model, name, revision=revision))
    except Exception as error:
        raise _NotOnHub(
            f"it is not a folder, and the hub gave no {name} for it ({_summary(error)})"
        ) from error


def _read_index(model: str, revision: str | None = None) -> dict[str, str]:
    """The file that holds each weight."""
    files = read_json(model, _INDEX, revision).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise ValueError(f"`weight_map` in {_INDEX} must map names to files; got {files!r:.80}")
    return files


def _weight_files(folder: Path) -> list[Path]:
    """Those that vLLM's loader reads. It skips hidden files, such as macOS's `._` ones."""
    if (folder / _INDEX).is_file():
        return [folder / name for name in sorted(set(_read_index(str(folder)).values()))]
    for suffix in ("safetensors", "bin", "pt"):
        files = sorted(folder.glob(f"[!.]*.{suffix}"))
        if suffix != "safetensors":
            files = [file for file in files if not file.stem.endswith(_NOT_WEIGHTS)]
        if files:
            return files
    return []


def _folder_shapes(folder: Path) -> Shapes:
    shapes: dict[str, tuple[int, ...]] = {}
    for file in _weight_files(folder):
        read = _header_shapes if file.suffix == ".safetensors" else _pickled_shapes
        try:
            shapes |= read(file)
        except Exception as error:
            raise ValueError(f"{file.name} cannot be read: {_summary(error)}") from error
    return shapes


def _header_facts(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """Config values that spare vLLM a look at the headers, where it would trip on `._` files."""
    from safetensors import safe_open

    dtype = config.get("dtype") or config.get("torch_dtype")
    file = _weight_files(folder)[0]
    if dtype is None and file.suffix == ".safetensors":
        with safe_open(file, framework="numpy") as weights:
            names = weights.keys()
            saved = {weights.get_slice(name).get_dtype() for name in names}
        dtype = next((_DTYPES[code] for code in _DTYPES if code in saved), None)
    # The classes that run a checked drafter never tie its head.
    return {"dtype": dtype or "float32", "tie_word_embeddings": False}


def _header_shapes(file: Path) -> Shapes:
    from safetensors import safe_open

    with safe_open(file, framework="numpy") as weights:
        names = weights.keys()
        return {name: tuple(weights.get_slice(name).get_shape()) for name in names}


def _pickled_shapes(file: Path) -> Shapes:
    import torch

    weights = torch.load(file, map_location="meta", weights_only=True)
    return {name: tuple(weight.shape) for name, weight in weights.items()}


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {first_line:.200}"
