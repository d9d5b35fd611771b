"""One model in one safetensors file."""

import json
import os
import secrets
import shutil
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from jaxml._core.info import PrecisionWarning, warn
from jaxml._core.inputs import settings
from jaxml._core.model import Model
from jaxml._saving._tree import Tensors, described, rebuilt
from jaxml.kmeans import Sweep

_VERSION = 3


def save(path: str | os.PathLike[str], model: Any) -> None:
    """Write any model, batch of models, chain or sweep to `path`, with its labels, ids and names.

    The file is replaced in one step, so a save that fails leaves the old one whole. A model that holds code, such as
    a callable kernel, raises `TypeError` before anything is written.

    >>> import jaxml, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     file = pathlib.Path(folder) / "model.safetensors"
    ...     jaxml.save(file, jaxml.gda.fit([[0.0], [2.0], [7.0], [9.0]], ["low", "low", "high", "high"]))
    ...     jaxml.load(file).predict([[8.0]]).tolist()
    ['high']
    """
    if not isinstance(model, Model | Sweep):
        cure = " Pickle an estimator." if hasattr(model, "model_") else " Save its .model." * hasattr(model, "model")
        raise TypeError(f"save(path, model) takes a fitted model second, not a {type(model).__name__}.{cure}")
    settings.require_concrete(
        "The model is traced, so it has no values yet. Save it outside jit, vmap and grad.", model
    )
    tensors: Tensors = {}
    tree = json.dumps(described(jax.tree.map(np.asarray, model), "", tensors), separators=(",", ":"))
    metadata = {"format": "jaxml", "format_version": str(_VERSION), "model": tree, "crc32": _checksum(tree, tensors)}
    _replace(Path(path), safetensors.numpy.save(tensors, metadata))


def _replace(path: Path, content: bytes) -> None:
    if path.exists() and not path.is_file():  # a pipe or a device is written to, and a folder refused
        path.write_bytes(content)
        return
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written, since the folder {path.parent} does not exist.")
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.is_file():
                shutil.copymode(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def _checksum(tree: str, tensors: Tensors) -> str:
    crc = zlib.crc32(tree.encode())
    for name, array in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {array.dtype} {list(array.shape)}".encode(), crc)
        crc = zlib.crc32(array.reshape(-1).data, crc)
    return f"{crc:08x}"


def load(path: str | os.PathLike[str]) -> Any:
    """The model that `save` wrote to `path`. No code from the file is run.

    A file that is cut short, damaged, of another kind or of a newer format raises `ValueError`. A float64 model needs
    `jax_enable_x64`; without it, it is rounded to float32 with a `PrecisionWarning`.
    """
    tree, tensors = _read(Path(path))
    try:
        model = rebuilt(json.loads(tree), tensors)
        if not isinstance(model, Model | Sweep):
            raise TypeError("it holds no model")
        model = jax.device_put(model)
    except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"{path} does not describe a model of jaxml's ({error!r}).") from None
    if not jax.enable_x64.value and any(array.dtype == np.float64 for array in tensors.values()):
        warn(f"{path} holds a float64 model, now rounded to float32. Turn on jax_enable_x64 first.", PrecisionWarning)
    return model


def _read(path: Path) -> tuple[str, Tensors]:
    try:
        with path.open("rb"), safetensors.safe_open(path, "numpy") as file:  # `open` names what the system refuses
            metadata = file.metadata() or {}
            version = metadata.get("format_version", "")
            if metadata.get("format") != "jaxml" or not version.isdecimal():
                raise ValueError(f"{path} is a safetensors file, but jaxml.save did not write it.")
            if not 1 <= int(version) <= _VERSION:
                raise ValueError(
                    f"{path} has format version {version}, and this jaxml reads up to {_VERSION}. "
                    "Upgrade jaxml to open a newer file."
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError) as error:
        raise ValueError(f"{path} is cut short, or is not a file from jaxml.save ({error}).") from None
    tree = metadata.get("model", "")
    if metadata.get("crc32") != _checksum(tree, tensors):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum.")
    return tree, tensors
