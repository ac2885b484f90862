"""Reads ranges of a Hugging Face model's weights, from a folder or the hub, without loading the model."""

import json
import math
import os
import pickle
import re
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from easy_context.errors import UserError
from easy_context.io.adapters import ADAPTER_WEIGHTS, TRAINED_CONFIG, WEIGHT_FILES, with_bases
from easy_context.io.hub import find_model_file, model_folder
from easy_context.weights.quantized import dequantized
from easy_context.weights.tensors import LazyTensor, TensorFile, Tensors, check_range, is_sealed, matches_seal

_SAMPLE = 4096
_BLOCK = 1 << 24
_TABLE = re.compile(r"\.(embed_tokens|embed_in|wte|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$")
_MAX_INDEX_BYTES = 64 << 20  # that of a model with 90,000 tensors has 9 MB


class PretrainedWeights:
    """A model's tensors, under the names that its files give them. Quantized ones get the type `dtype`."""

    def __init__(self, model: str, dtype: torch.dtype = torch.bfloat16) -> None:
        entry = find_model_file(model, *WEIGHT_FILES)
        if entry is None:
            raise UserError(
                f"{model} has no weights (model.safetensors, pytorch_model.bin or an index of shards). "
                "Name a model that has them, or give --from-scratch to start from random ones."
            )
        names = shard_names(model_folder(model, entry) / entry) if entry.endswith(".json") else [entry]
        folder = model_folder(model, *names)
        self._paths, self.file_names = [folder / name for name in names], sorted({entry, *names})
        files = [open_weight_file(path) for path in self._paths]
        self.headers = [file.metadata for file in files]
        self.tensors = {name: tensor for file in files for name, tensor in file.tensors.items()}
        if quantization := _quantization(folder):
            self.tensors = dequantized(self.tensors, quantization, dtype)

    def verify(self, rank: int = 0, world: int = 1) -> None:
        """Checks this rank's share of the files against their checksums. Only our own exports have any."""
        for path in self._paths[rank::world]:
            require_intact(path)

    def are_equal(self, name: str, other: str) -> bool:
        one, another = self.tensors[name], self.tensors[other]
        size = math.prod(one.shape)
        ranges = ((start, min(size, start + _BLOCK)) for start in range(0, size, _BLOCK))
        return one.shape == another.shape and all(
            torch.equal(one.part(*span).float(), another.part(*span).float()) for span in ranges
        )

    @cached_property
    def fingerprint(self) -> str:
        """Covers the names, the shapes and the middle of every tensor, but not the files that hold them.

        Checkpoints store it, so it must stay the same in every release.
        """
        return fingerprint(self.tensors)


def fingerprint(tensors: Tensors, rounded_to: torch.dtype = torch.float32) -> str:
    """Returns a hash of the tensors' names, shapes and middle elements."""
    digest = xxhash.xxh3_128()
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, tensor.shape]).encode())
        digest.update(middle(tensor).to(rounded_to).float().numpy().tobytes())
    return digest.hexdigest()


def middle(tensor: LazyTensor) -> Tensor:
    """Returns a sample of a tensor's elements, which is cheap to read."""
    size = math.prod(tensor.shape)
    start = max(0, (size - _SAMPLE) // 2)
    return tensor.part(start, min(size, start + _SAMPLE))


def require_intact(path: Path) -> None:
    """Refuses a weight file that holds its own checksum and does not match it."""
    if is_sealed(path) and not matches_seal(path):
        raise UserError(
            f"{path} does not match its checksum: it was damaged after it was exported. Copy it again, "
            "or repeat `easy-context export`."
        )


def has_weights(model: str) -> bool:
    """Tells whether the model or, for an adapter, its base has weights. It downloads none of them."""
    return find_model_file(with_bases(model)[-1], *WEIGHT_FILES) is not None


def adapter_vocab_size(model: str) -> int:
    """Returns the rows of the embeddings that peft has saved whole in an adapter, as it does for added tokens."""
    sizes = [0]
    for adapter in with_bases(model)[:-1]:
        name = find_model_file(adapter, *ADAPTER_WEIGHTS)
        if name and not find_model_file(adapter, TRAINED_CONFIG):
            tensors = open_weight_file(model_folder(adapter, name) / name).tensors
            sizes += [one.shape[0] for key, one in tensors.items() if _TABLE.search(key) and one.shape]
    return max(sizes)


class _PickledFile:
    """A `.bin` file. It is mapped anew for each read, so that what was read does not stay resident."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.metadata: dict[str, str] = {}
        try:
            self.tensors = {
                name: LazyTensor(tuple(tensor.shape), tensor.dtype, partial(self._read, name))
                for name, tensor in self._map().items()
            }
        except (pickle.UnpicklingError, AttributeError) as error:
            raise ValueError("it holds more than tensors, and could run code if it were loaded") from error
        except (RuntimeError, EOFError, OSError) as error:
            raise ValueError("it is truncated, or was written by a torch older than 1.6") from error

    def _read(self, name: str, start: int, stop: int) -> Tensor:
        check_range(name, self.tensors[name].shape, start, stop)
        return self._map()[name].detach().reshape(-1)[start:stop].clone()

    def _map(self) -> dict[str, Tensor]:
        return torch.load(self._path, map_location="cpu", weights_only=True, mmap=True)


def _quantization(folder: Path) -> dict[str, Any] | None:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        return config.get("quantization_config") or config.get("text_config", {}).get("quantization_config")
    except (OSError, ValueError, AttributeError):  # whoever reads the config reports that
        return None


def open_weight_file(path: Path) -> TensorFile | _PickledFile:
    """Opens a safetensors or a `.bin` file, or says what is wrong with it."""
    try:
        with path.open("rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise UserError(
                    f"{path} is a git-lfs pointer, not weights. Run `git lfs pull` in its folder."
                )
        return TensorFile(path) if path.suffix == ".safetensors" else _PickledFile(path)
    except FileNotFoundError:
        raise UserError(f"The weight file {path} is missing. Download or copy the model again.") from None
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read the weights in {path}: {error}. Download or copy the file again."
        ) from error


def shard_names(index: Path) -> list[str]:
    try:
        with index.open("rb") as file:
            content = json.loads(file.read(_MAX_INDEX_BYTES))
        return sorted(set(map(os.fspath, content["weight_map"].values())))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(
            f"{index} is not an index of shards of at most {_MAX_INDEX_BYTES >> 20} MiB ({error!r:.200}). "
            "Download or copy it again."
        ) from error
