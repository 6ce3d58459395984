"""Finds a model's files and fingerprints them, without loading torch."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO

import msgspec
import xxhash

from relay_protocol.errors import SettingsError
from relay_protocol.settings import WorkerSettings

MODELOPT_CONFIG = "hf_quant_config.json"  # Older exports describe their quantization only here.
_INDEX = "model.safetensors.index.json"
_WEIGHT_FILES = ["model*.safetensors", "mtp*.safetensors", _INDEX]
_PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]
_TEXT_FILES = [
    "config.json",
    MODELOPT_CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.*",
    *_PROCESSOR_FILES,
]
_MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
_SAMPLES, _SAMPLE_BYTES = 4, 1024


class _SafetensorsIndex(msgspec.Struct):
    weight_map: dict[str, str]


class _TensorHeader(msgspec.Struct):
    data_offsets: tuple[int, int] = (0, 0)  # the header's metadata entry has none


def loads_weights(settings: WorkerSettings) -> bool:
    return settings.engine == "torch" and settings.load_format == "safetensors"


def locate(
    model: str, weights: bool = True, commit: str | None = None, latest: bool = False
) -> Path:
    """The folder that holds `model`, a folder or a Hugging Face name, downloaded if need be."""
    files = _TEXT_FILES + (_WEIGHT_FILES if weights else [])
    complete = partial(_complete, weights=weights)
    folder = find_snapshot("model", model, files, complete, commit, latest)
    if _lacks_processor(folder):  # A cache may have only the files that text needs.
        with contextlib.suppress(SettingsError):
            return find_snapshot("model", model, files, complete, folder.name, latest=True)
    return folder


def locate_config(model: str, commit: str | None = None) -> Path:
    """As `locate`, but it downloads only what describes the model's shape."""
    files = ["config.json", MODELOPT_CONFIG]
    return find_snapshot("model", model, files, partial(_complete, weights=False), commit, False)


def find_snapshot(
    kind: str,
    name: str,
    files: list[str],
    complete: Callable[[Path], Path],
    commit: str | None,
    latest: bool,
) -> Path:
    """Find a folder, or get `files` from Hugging Face. `complete` raises if any is missing.

    With `latest`, a cached branch is used only if it is up to date, or the hub cannot be reached.
    """
    folder = Path(name).expanduser()
    if os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on an over-long name)
        return complete(folder.resolve())
    if name.startswith(("/", ".", "~")):
        raise SettingsError(f"the {kind} folder {name} does not exist")

    from huggingface_hub import snapshot_download  # slow to import, and a folder does not need it

    def fetch(offline: bool) -> Path:
        snapshot = snapshot_download(
            name,
            revision=commit,
            allow_patterns=files,
            ignore_patterns="*/*",
            local_files_only=offline,
        )
        return complete(Path(snapshot))

    if not latest:
        with contextlib.suppress(OSError, ValueError, SettingsError):
            return fetch(offline=True)
    try:
        return fetch(offline=False)
    except SettingsError:
        raise
    except Exception as error:  # the hub's errors and its HTTP client's share no base
        cause = " ".join(str(error).split())
        raise SettingsError(
            f"the {kind} {name!r} is not a folder, and Hugging Face did not provide it: {cause}"
        ) from error


def has_processor(path: Path) -> bool:
    return any((path / name).is_file() for name in _PROCESSOR_FILES)


def weight_files(path: Path) -> list[Path]:
    """The checkpoint's safetensors files. Raises if one is missing."""
    names = ["model.safetensors"]
    if not (path / names[0]).is_file() and (path / _INDEX).is_file():
        try:
            index = msgspec.json.decode((path / _INDEX).read_bytes(), type=_SafetensorsIndex)
        except msgspec.DecodeError as error:
            raise SettingsError(f"{path / _INDEX} is damaged: {error}") from error
        names = sorted(set(index.weight_map.values()))
    for name in names:
        if not (path / name).is_file():
            raise SettingsError(f"{path} has no {name}: weights must be in safetensors files")
    return [path / name for name in names]


def tensor_names(path: Path) -> set[str]:
    names = set[str]()
    for file in weight_files(path):
        with file.open("rb") as stream:
            names.update(_read_header(stream, file)[1])
    return names


def revision(path: Path) -> str:
    """A fingerprint of the config and weights. It samples each tensor, so it takes milliseconds."""
    digest = xxhash.xxh3_64((path / "config.json").read_bytes())
    if (path / "model.safetensors").is_file() or (path / _INDEX).is_file():
        for file in weight_files(path):
            digest.update(_sample(file))
    return digest.hexdigest()


def _complete(path: Path, weights: bool) -> Path:
    if not (path / "config.json").is_file():
        raise SettingsError(f"{path} has no config.json, so it is not a model")
    if weights:
        weight_files(path)
    return path


def _lacks_processor(path: Path) -> bool:
    return not has_processor(path) and b'"vision_config"' in (path / "config.json").read_bytes()


def _read_header(stream: BinaryIO, file: Path) -> tuple[bytes, dict[str, _TensorHeader | None]]:
    length = int.from_bytes(stream.read(8), "little")
    header = stream.read(length) if length <= _MAX_HEADER_BYTES else b""
    try:
        return header, msgspec.json.decode(header, type=dict[str, _TensorHeader | None])
    except msgspec.DecodeError as error:
        raise SettingsError(f"{file} is not a safetensors file: {error}") from error


def _sample(file: Path) -> bytes:
    """A safetensors file's header, and evenly spaced pieces of every tensor."""
    with file.open("rb", buffering=0) as stream:
        header, extents = _read_header(stream, file)
        pieces, length = [header], len(header)
        for start, stop in (extent.data_offsets for extent in extents.values() if extent):
            if not 0 <= start <= stop <= file.stat().st_size - 8 - length:
                raise SettingsError(f"{file} is cut short or damaged")
            size = min(_SAMPLE_BYTES, stop - start)
            for i in range(_SAMPLES):
                offset = start + (stop - start - size) * i // (_SAMPLES - 1)
                pieces.append(os.pread(stream.fileno(), size, 8 + length + offset))
    return b"".join(pieces)
