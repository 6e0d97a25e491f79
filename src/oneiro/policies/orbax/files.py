"""openpi's Orbax checkpoints on disk: a JSON list of key paths, and a Zarr array for each.

TensorStore, which Orbax itself stores arrays with, is all that this takes. So JAX is never loaded
and cannot claim the GPU, and the devices that a checkpoint was sharded over do not matter.
"""

from __future__ import annotations

import math
import os
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oneiro.core.errors import OneiroError, needing_extra
from oneiro.core.files import is_vacant, read_json, refuse_placeholder, staged_folder, write_json

if TYPE_CHECKING:
    from torch import Tensor

TREE_FILE, MANIFEST_FILE = "_METADATA", "manifest.ocdbt"
CARRIED_FILES = ("_CHECKPOINT_METADATA", "_sharding")
COMMIT_FILE = "commit_success.txt"  # In a bucket, Orbax takes a folder without it as unfinished.
# Where the arrays lie: in an OCDBT database, or in a folder each.
ARRAY_ENTRIES = (MANIFEST_FILE, "d", "ocdbt.*", "array_metadatas", "params.*")
STORES_ZEROS = "store_array_data_equal_to_fill_value"
FLOATS = ("bfloat16", "float16", "float32", "float64")
SEARCH_DEPTH = 5  # openpi trains into checkpoints/CONFIG/RUN/STEP/params.
CHUNK_ELEMENTS = 2**24


def find_params(folder: Path) -> Path | None:
    """The one Orbax folder of weights at or below `folder`."""
    places = []
    for place, inner, files in os.walk(folder, followlinks=True):
        if TREE_FILE in files or MANIFEST_FILE in files:
            places.append(Path(place))
            inner.clear()
        elif len(Path(place).relative_to(folder).parts) == SEARCH_DEPTH:
            inner.clear()
        inner[:] = [
            name
            for name in inner
            if name != "train_state" and name[0] != "." and ".orbax-checkpoint-tmp" not in name
        ]
    if len(places) > 1:
        listed = ", ".join(sorted(path.relative_to(folder).as_posix() for path in places))
        raise OneiroError(f"{folder} holds several checkpoints: {listed}. Give the path of one.")
    return places[0] if places else None


def own_entries(params: Path) -> list[Path]:
    """What Orbax wrote in the folder, as against what a user has added."""
    patterns = (TREE_FILE, *CARRIED_FILES, COMMIT_FILE, *ARRAY_ENTRIES)
    return [path for pattern in patterns for path in params.glob(pattern)]


def read_shapes(params: Path) -> dict[str, tuple[int, ...]]:
    """The shapes of what `read_tensors` gives, without reading any weights."""
    return _Checkpoint(params).layout.tensor_shapes()


def read_tensors(params: Path) -> dict[str, Tensor]:
    """CPU tensors under the names of openpi's PyTorch model, with any LoRA merged in."""
    checkpoint = _Checkpoint(params)
    if ranks := checkpoint.layout.unusual_ranks():
        warnings.warn(
            f"{params} has LoRA of rank {sorted(ranks)}, unlike openpi's own variants, and does "
            "not record its alpha. The merged weights are right only if alpha equalled the rank, "
            "without rsLoRA.",
            stacklevel=2,
        )
    return checkpoint.layout.to_tensors(checkpoint.read)


def write_tensors(source: Path, changed: Mapping[str, Tensor], out: Path) -> None:
    """Write `source` again at `out`, with `changed` in place of the tensors of those names.

    The tree stays the same, so that the config which loaded `source` loads `out`. A changed array
    is stored in fp32 at least, takes in its LoRA pair, and has that pair's `lora_b` zeroed.
    """
    if not is_vacant(out):
        raise OneiroError(f"{out} exists. Remove it, or choose another folder.")
    checkpoint = _Checkpoint(source)
    with staged_folder(out) as folder:
        try:
            store = _open_store(folder, ocdbt=True)
            for path, array in checkpoint.layout.to_arrays(checkpoint.read, changed):
                _write_array(store / f"{checkpoint.keys[path]}/", array)
        except ValueError as error:
            raise OneiroError(
                f"{out} could not be written ({_cause(error)}). Check the disk's free space."
            ) from None
        storage = {"use_ocdbt": True, "use_zarr3": False, STORES_ZEROS: True}
        write_json(folder / TREE_FILE, checkpoint.tree | storage)
        for name in CARRIED_FILES:
            if (source / name).is_file():
                shutil.copyfile(source / name, folder / name)
        (folder / COMMIT_FILE).touch()


class _Checkpoint:
    """A folder whose arrays are opened and checked, but not yet read."""

    def __init__(self, folder: Path) -> None:
        from oneiro.policies.orbax.names import Layout

        tensorstore = _tensorstore()
        refuse_placeholder(folder / TREE_FILE)
        self.folder, self.tree = folder, read_json(folder / TREE_FILE)
        self.keys = _storage_keys(self.tree, folder)
        ocdbt = self.tree.get("use_ocdbt") or any(folder.glob("*ocdbt*"))
        if ocdbt:
            refuse_placeholder(folder / MANIFEST_FILE)
        spec = {
            "driver": "zarr3" if self.tree.get("use_zarr3") else "zarr",
            # Early Orbax left out chunks of zeros. Since then, an absent chunk is a lost one.
            "fill_missing_data_reads": not self.tree.get(STORES_ZEROS),
        }
        with self._reading(MANIFEST_FILE):
            store = _open_store(folder, ocdbt)
        self.arrays = {}
        for path, key in self.keys.items():
            with self._reading(path):
                opening = tensorstore.open(spec, kvstore=store / f"{key}/", read=True)
                self.arrays[path] = opening.result()
        self.layout = Layout({path: array.shape for path, array in self.arrays.items()}, folder)
        for path, array in self.arrays.items():
            if array.dtype.name not in FLOATS:
                raise OneiroError(
                    f"{folder}: {path} holds {array.dtype.name}. Use a checkpoint that has not "
                    "been quantised."
                )

    def read(self, path: str) -> Tensor:
        import torch

        with self._reading(path):
            array = self.arrays[path].read().result()
        if array.dtype.name == "bfloat16":  # PyTorch does not know NumPy's add-on type.
            return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
        return torch.from_numpy(array)

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:  # TensorStore reports bad files this way, whatever the fault.
            for path in sorted(self.folder.rglob("*")):
                if path.is_file():
                    refuse_placeholder(path)
            raise OneiroError(
                f"{self.folder} is damaged or incomplete: {what} cannot be read "
                f"({_cause(error)}). Copy or download the whole folder again."
            ) from None


def _storage_keys(tree: dict[str, Any], folder: Path) -> dict[str, str]:
    """Each array's path in the model, and the key that it is stored under."""
    try:
        paths = [
            [str(step["key"]) for step in leaf["key_metadata"]]
            for leaf in tree["tree_metadata"].values()
            if not leaf["value_metadata"].get("skip_deserialize")  # None, or an empty branch.
        ]
    except (KeyError, TypeError, AttributeError):
        raise OneiroError(
            f"{folder / TREE_FILE} does not list an Orbax checkpoint's arrays. Download it again."
        ) from None
    if not paths or any(path[:1] != ["params"] for path in paths):
        raise OneiroError(
            f"{folder} holds something other than a model's parameters. "
            "Use the `params` folder of an openpi checkpoint."
        )
    # Training leaves "value" at the end of every path. Released checkpoints may not have it.
    end = -1 if all(path[-1] == "value" for path in paths) else None
    return {"/".join(path[1:end]): ".".join(path) for path in paths}


def _write_array(store: Any, tensor: Tensor) -> None:
    import torch

    tensorstore = _tensorstore()
    if tensor.dtype == torch.bfloat16:
        array = tensor.view(torch.int16).numpy().view(tensorstore.bfloat16.numpy_dtype)
    else:
        array = tensor.numpy()
    length, *rest = array.shape
    rows = min(length, max(1, CHUNK_ELEMENTS // math.prod(rest)))
    spec = {
        "driver": "zarr",
        "metadata": {"chunks": [rows, *rest], "compressor": {"id": "zstd", "level": 1}},
        "store_data_equal_to_fill_value": True,
    }
    stored = tensorstore.open(
        spec, kvstore=store, create=True, dtype=array.dtype, shape=array.shape
    ).result()
    for start in range(0, length, rows):  # TensorStore copies all that it is given at once.
        part = slice(start, min(start + rows, length))
        stored[part].write(array[part]).result()


def _open_store(folder: Path, ocdbt: bool) -> Any:
    """Arrays are either packed into one OCDBT database, or have a folder each."""
    files = {"driver": "file", "path": f"{folder.resolve().as_posix()}/"}
    spec = {"driver": "ocdbt", "base": files} if ocdbt else files
    return _tensorstore().KvStore.open(spec).result()


def _cause(error: Exception) -> str:
    """TensorStore's message, without the specs and source lines that it appends in brackets."""
    return re.split(r" \[[a-z_ ]+=", str(error))[0]


def _tensorstore() -> Any:
    with needing_extra("A JAX checkpoint", "TensorStore", "orbax"):
        import tensorstore
    return tensorstore
