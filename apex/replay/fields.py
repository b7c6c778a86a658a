"""What an item consists of, and the checks on data that claims to fit."""

import math
import operator
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from apex.core.arrays import Array
from apex.errors import UsageError


@dataclass(frozen=True)
class Field:
    """The shape and dtype of one value of an item, without the batch axis.

    Fields that name the same `pool` store a value that repeats among neighbouring items only once.
    With `stack_axes=1`, the unit of sharing is each slice along the first axis, such as a stack's frames.
    """

    shape: tuple[int, ...]
    dtype: str
    _: KW_ONLY
    pool: str | None = None
    stack_axes: int = 0

    def __post_init__(self) -> None:
        try:
            shape = tuple(operator.index(size) for size in self.shape)
            dtype = np.dtype(self.dtype)
        except TypeError as error:
            raise UsageError(f"a Field takes a tuple of sizes and a dtype, as in ((8,), 'float32'): {error}") from None
        if any(size < 1 for size in shape):
            raise UsageError(f"every size in a Field's shape must be at least 1, not {shape}")
        if dtype.kind not in "biuf" or dtype.itemsize > 8:
            raise UsageError(f"a Field holds booleans, integers or floats of up to 64 bits, not {dtype}")
        if not 0 <= self.stack_axes <= (len(shape) if self.pool else 0):
            raise UsageError(f"stack_axes={self.stack_axes} needs a pool, and as many axes in the shape")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", dtype.name)

    @property
    def index_shape(self) -> tuple[int, ...]:
        """The shape of an item's indices into the pool."""
        return self.shape[: self.stack_axes]

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of one row of the pool."""
        return self.shape[self.stack_axes :]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * np.dtype(self.dtype).itemsize


def flatten(tree: Mapping[str, Any], parent: str = "") -> dict[str, Any]:
    """Turn `{"obs": {"camera": x}}` into `{"obs/camera": x}`."""
    if not isinstance(tree, Mapping):
        raise UsageError(f"expected a dict with an entry per field, not a {type(tree).__name__}")
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if not isinstance(name, str) or not name or "/" in name:
            raise UsageError(f"{name!r} is not a valid field name: use a string without '/'")
        flat |= flatten(value, f"{parent}{name}/") if isinstance(value, Mapping) else {parent + name: value}
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`."""
    tree: dict[str, Any] = {}
    for path, value in flat.items():
        *parents, name = path.split("/")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = value
    return tree


def conform(fields: Mapping[str, Field], data: Mapping[str, Any]) -> dict[str, Array]:
    """Check a batch against the fields, and return its columns in the declared dtypes."""
    columns = flatten(data)
    if columns.keys() != fields.keys():
        raise UsageError(f"the data has the fields {sorted(columns)}, but the replay has {sorted(fields)}")
    arrays = {name: _conform_column(name, field, columns[name]) for name, field in fields.items()}
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise UsageError(f"the fields hold different numbers of items: {lengths}")
    return arrays


def _conform_column(name: str, field: Field, values: Any) -> Array:
    array = np.asarray(values)
    if array.ndim == 0 or array.shape[1:] != field.shape:
        raise UsageError(f"field {name!r} has shape {array.shape}: expected a batch axis, then {field.shape}")
    if array.dtype == field.dtype:
        return array
    if array.dtype.kind in "biuf":
        with np.errstate(invalid="ignore", over="ignore"):
            cast = array.astype(field.dtype)
        # Floats may round. Any other change would make the stored item differ from the one that was added.
        intact = np.isinf(cast) == np.isinf(array) if cast.dtype.kind == "f" else cast == array
        if intact.all():
            return cast
    raise UsageError(f"field {name!r} has {array.dtype} values that {field.dtype} cannot hold")
