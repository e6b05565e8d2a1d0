"""`ai.onnx.ml`: preparing features, and maps."""

import functools
from collections.abc import Sequence, Sized
from typing import Any, Literal

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.array.creation import in_numpy
from ggml_py.errors import InvalidArgument
from ggml_py.ir.limits import check_array
from ggml_py.ir.ops import require
from ggml_py.onnx.dtypes import type_name
from ggml_py.onnx.operators.common import as_index
from ggml_py.onnx.registry import operator

ml_operator = functools.partial(operator, domain="ai.onnx.ml")
Floats = Sequence[float]
Ints = Sequence[int]
Strings = Sequence[str]


def one_of(
    *,
    floats: Floats = (),
    ints: Ints = (),
    strings: Strings = (),
    tensor: np.ndarray | None = None,
) -> np.ndarray:
    """An attribute that has a spelling for each type."""
    given = [
        np.array(values, dtype)
        for values, dtype in ((floats, np.float32), (ints, np.int64), (strings, object))
        if values
    ] + ([] if tensor is None else [tensor])
    require(len(given) < 2, "a list is given in more than one type")
    return as_list(given[0]) if given else np.zeros(0, np.float32)


def as_list(tensor: np.ndarray) -> np.ndarray:
    require(tensor.ndim == 1, f"a list is given as a tensor of shape {list(tensor.shape)}")
    return tensor


def require_same_length(**lists: Sized) -> None:
    lengths = {name: len(each) for name, each in lists.items()}
    require(len(set(lengths.values())) == 1, f"these lists differ in length: {lengths}")


def per_column(name: str, values: Floats | np.ndarray, x: Array) -> Array:
    """One for each column of `x`, or one for all."""
    columns = x.shape[-1] if x.ndim else 1
    require(len(values) == 1 or len(values) == columns, f"it has {len(values)} {name} for {columns} column(s)")
    return xp.asarray(values if x.ndim else values[0])


def as_rows(x: Array) -> Array:
    """A vector is one sample."""
    require(x.ndim > 0, "it needs a sample or a batch of them, not a scalar")
    return x[None] if x.ndim == 1 else xp.flatten(x, 1)


@ml_operator("ArrayFeatureExtractor")
def array_feature_extractor(x: Array, indices: Array) -> Array:
    return xp.take(x[None] if x.ndim == 1 else x, xp.flatten(indices), axis=-1, from_end=False)


@ml_operator("Binarizer")
def binarizer(x: Array, *, threshold: float = 0.0) -> Array:
    return (x > threshold).astype(x.dtype)


@ml_operator("Scaler")
def scaler(x: Array, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Array:
    return ((x - per_column("offsets", offset, x)) * per_column("scales", scale, x)).astype(xp.float32)


@ml_operator("Normalizer")
def normalizer(x: Array, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Array:
    x = x.astype(xp.float32)
    total = (xp.max if norm == "MAX" else xp.sum)({"MAX": x, "L1": abs(x), "L2": x * x}[norm], axis=-1, keepdims=True)
    return xp.where(total == 0, x, x / (xp.sqrt(total) if norm == "L2" else total))


@ml_operator("Imputer")
def imputer(
    x: Array,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Array:
    replaced = replaced_value_int64 if imputed_value_int64s else replaced_value_float
    imputed = one_of(floats=imputed_value_floats, ints=imputed_value_int64s).astype(x.dtype)
    return xp.where(xp.isnan(x) if replaced != replaced else x == replaced, per_column("values", imputed, x), x)


@ml_operator("FeatureVectorizer")
def feature_vectorizer(*inputs: Array, inputdimensions: Ints) -> Array:
    require_same_length(inputs=inputs, inputdimensions=inputdimensions)
    rows = [as_rows(x).astype(xp.float32) for x in inputs]
    fitted = [xp.pad(x, [(0, 0), (0, width - x.shape[1])]) for x, width in zip(rows, inputdimensions, strict=True)]
    return xp.concat(fitted, axis=1)


def _look_up(x: Array, keys: np.ndarray, values: np.ndarray, default: Any) -> Array:
    """Without a default, an unknown key is an error. NaN is a key like any other."""
    require_same_length(keys=keys, values=values)
    require(
        x.dtype.hasobject == keys.dtype.hasobject or not len(keys),
        f"its keys are {type_name(keys.dtype)}, and its input {type_name(x.dtype)}",
    )
    table = {key if key == key else None: value for key, value in zip(keys.tolist(), values.tolist(), strict=True)}

    def translate(x: np.ndarray) -> np.ndarray:
        found = [table.get(key if key == key else None, default) for key in x.ravel().tolist()]
        if default is None and None in found:
            raise InvalidArgument(f"{x.item(found.index(None))!r} is not one of the categories")
        return np.array(found, values.dtype).reshape(x.shape)

    return in_numpy(translate, x, shape=x.shape, dtype=values.dtype)


@ml_operator("CategoryMapper")
def category_mapper(
    x: Array,
    *,
    cats_int64s: Ints,
    cats_strings: Strings,
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Array:
    numbers, names = one_of(ints=cats_int64s), one_of(strings=cats_strings)
    if x.dtype.hasobject:
        return _look_up(x, names, numbers, default_int64)
    return _look_up(x, numbers, names, default_string)


@ml_operator("LabelEncoder")
def label_encoder_1(
    x: Array,
    *,
    classes_strings: Strings,
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Array:
    return category_mapper(
        x,
        cats_int64s=range(len(classes_strings)),
        cats_strings=classes_strings,
        default_int64=default_int64,
        default_string=default_string,
    )


@ml_operator("LabelEncoder", since=2)
def label_encoder(
    x: Array,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: np.ndarray | None = None,
    keys_floats: Floats = (),
    keys_int64s: Ints = (),
    keys_strings: Strings = (),
    keys_tensor: np.ndarray | None = None,
    values_floats: Floats = (),
    values_int64s: Ints = (),
    values_strings: Strings = (),
    values_tensor: np.ndarray | None = None,
) -> Array:
    keys = one_of(floats=keys_floats, ints=keys_int64s, strings=keys_strings, tensor=keys_tensor)
    values = one_of(floats=values_floats, ints=values_int64s, strings=values_strings, tensor=values_tensor)
    by_kind = {"f": default_float, "i": default_int64, "O": default_string}
    require(values.dtype.kind in by_kind, f"its values cannot be {type_name(values.dtype)}")
    require(
        default_tensor is None or (default_tensor.size, default_tensor.dtype.kind) == (1, values.dtype.kind),
        f"default_tensor must be one {type_name(values.dtype)}, as the values are",
    )
    return _look_up(x, keys, values, by_kind[values.dtype.kind] if default_tensor is None else default_tensor.item())


@ml_operator("OneHotEncoder")
def one_hot_encoder(x: Array, *, cats_int64s: Ints = (), cats_strings: Strings = (), zeros: int = 1) -> Array:
    categories = one_of(ints=cats_int64s, strings=cats_strings)
    places = np.arange(len(categories))
    found = _look_up(x if x.dtype.hasobject else as_index(x), categories, places, -1 if zeros else None)
    return (found[..., None] == places).astype(xp.float32)


@ml_operator("ZipMap", eager=True)
def zip_map(x: np.ndarray, *, classlabels_int64s: Ints = (), classlabels_strings: Strings = ()) -> list[Any]:
    labels = classlabels_strings or classlabels_int64s
    rows = np.atleast_2d(x)
    require(rows.shape[1:] == (len(labels),), f"it has {len(labels)} labels for scores of shape {list(x.shape)}")
    order = sorted(range(len(labels)), key=labels.__getitem__)  # ONNX Runtime's maps are sorted by key
    keys = [labels[at] for at in order]
    return [dict(zip(keys, row)) for row in rows[:, order].tolist()]


@ml_operator("DictVectorizer", eager=True)
def dict_vectorizer(x: dict[Any, Any], *, int64_vocabulary: Ints = (), string_vocabulary: Strings = ()) -> np.ndarray:
    dtype = np.asarray(next(iter(x.values()), np.float32(0))).dtype
    dtype, blank = (np.dtype(object), "") if dtype.kind in "UO" else (dtype, 0)
    return np.array([[x.get(key, blank) for key in string_vocabulary or int64_vocabulary]], dtype)


@ml_operator("CastMap", eager=True)
def cast_map(
    x: dict[int, Any],
    *,
    cast_to: Literal["TO_FLOAT", "TO_STRING", "TO_INT64"] = "TO_FLOAT",
    map_form: Literal["DENSE", "SPARSE"] = "DENSE",
    max_map: int = 1,
) -> np.ndarray:
    require(all(isinstance(key, int) for key in x), "the map's keys must be integers")
    check_array([max_map], np.dtype(object))
    values = [x.get(key, "0") for key in (sorted(x) if map_form == "DENSE" else range(max_map))]
    if cast_to == "TO_STRING":
        return np.array([[value if isinstance(value, str) else f"{value:f}" for value in values]], object)
    return np.array([list(map(_number, values))]).astype(np.float32 if cast_to == "TO_FLOAT" else np.int64)


def _number(value: Any) -> float:
    try:
        return float(value)
    except ValueError:
        raise InvalidArgument(f"cannot read {value!r} as a number") from None
