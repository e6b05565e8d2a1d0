"""Text, and the decoding of images. A string tensor is an array of Python objects."""

import io
import itertools
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from ggml_py.errors import InvalidArgument, InvalidModel, InvalidType, Unsupported
from ggml_py.ir.limits import check_array, check_bytes
from ggml_py.ir.ops import broadcast_shapes, require
from ggml_py.onnx.registry import Flag, operator

LONGEST_TEXT = 1 << 25


def _require_strings(*inputs: np.ndarray) -> None:
    if wrong := [x.dtype for x in inputs if not x.dtype.hasobject]:
        raise InvalidType(f"it needs strings, not {wrong[0]}")


@operator("StringConcat", since=20, eager=True)
def string_concat(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    _require_strings(a, b)
    shape = broadcast_shapes(a.shape, b.shape)
    longest = sum(max(map(len, each.flat), default=0) for each in (a, b))
    if longest > LONGEST_TEXT:
        raise Unsupported(f"a string of {longest:,} characters; the limit is {LONGEST_TEXT:,}")
    check_bytes(math.prod(map(int, shape)) * (longest + 8), "the joined strings")
    return np.asarray(a + b, object)


@operator("StringSplit", since=20, eager=True)
def string_split(x: np.ndarray, *, delimiter: str = "", maxsplit: int = -1) -> tuple[np.ndarray, np.ndarray]:
    _require_strings(x)
    texts: list[str] = [text if delimiter else text.rstrip() for text in x.flat]
    rows = [text.split(delimiter or None, maxsplit) if text else [] for text in texts]
    longest = max(map(len, rows), default=0)
    parts = np.array([row + [""] * (longest - len(row)) for row in rows], object)
    return parts.reshape(*x.shape, longest), np.array([len(row) for row in rows], np.int64).reshape(x.shape)


@operator("StringNormalizer", since=10, eager=True)
def string_normalizer(
    x: np.ndarray,
    *,
    case_change_action: Literal["LOWER", "UPPER", "NONE"] = "NONE",
    is_case_sensitive: Flag = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> np.ndarray:
    _require_strings(x)
    if locale.lower().startswith(("tr", "az")):  # their I and i are no pair
        raise Unsupported(f"the locale {locale!r}: case follows Unicode's default rules")
    require(x.ndim > 0 and x.shape[:-1] in ((), (1,)), f"needs shape [n] or [1, n], not {list(x.shape)}")
    fold = str if is_case_sensitive else str.lower
    change, stops = {"LOWER": str.lower, "UPPER": str.upper}.get(case_change_action, str), set(map(fold, stopwords))
    return np.array([change(text) for text in x.flat if fold(text) not in stops] or [""], object, ndmin=x.ndim)


@operator("RegexFullMatch", since=20, eager=True)
def regex_full_match(x: np.ndarray, *, pattern: str) -> np.ndarray:
    """ONNX's syntax is RE2's, which also matches in linear time. Python's own can take for ever."""
    import re2  # type: ignore[import-untyped]

    _require_strings(x)
    options = re2.Options()
    options.log_errors = False
    try:
        compiled = re2.compile(_utf8(pattern), options)
    except re2.error as error:
        raise InvalidModel(f"cannot compile the pattern {pattern!r}: {error.args[0]!r}") from error
    return np.array([bool(compiled.fullmatch(_utf8(text))) for text in x.flat], bool).reshape(x.shape)


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise InvalidArgument(f"{text[:40]!r} is not UTF-8") from None


@operator("TfIdfVectorizer", since=9, eager=True)
def tf_idf_vectorizer(
    x: np.ndarray,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: Literal["TF", "IDF", "TFIDF"],
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> np.ndarray:
    require(x.ndim <= 2, f"needs a sequence or a batch of them, not shape {list(x.shape)}")
    pool = pool_strings or pool_int64s
    require(len(ngram_counts) > 0 and len(ngram_indexes) > 0, "it lists no n-grams")
    require(
        min_gram_length > 0 and min(*ngram_counts, *ngram_indexes) >= 0 and max(ngram_counts) <= len(pool),
        f"min_gram_length must be positive, and the counts and indexes must lie within the pool of {len(pool)}",
    )
    sections = enumerate(itertools.pairwise([*ngram_counts, len(pool)]), 1)
    grams = [tuple(pool[at : at + length]) for length, (start, end) in sections for at in range(start, end, length)]
    require(
        len(grams) == len(ngram_indexes) == len(weights or grams),
        f"it has {len(grams)} n-grams, {len(ngram_indexes)} indexes and {len(weights)} weights",
    )
    check_array([len(np.atleast_2d(x)), max(ngram_indexes) + 1], np.dtype(np.float32))
    columns, rows = dict(zip(grams, ngram_indexes, strict=True)), np.atleast_2d(x).tolist()
    counts = np.zeros((len(rows), max(ngram_indexes) + 1), np.float32)
    for row, items in zip(counts, rows):
        for length in range(min_gram_length, min(max_gram_length, len(ngram_counts)) + 1):
            for step in range(1, 2 + (min(max_skip_count, len(items)) if length > 1 else 0)):
                for gram in filter(columns.__contains__, zip(*(items[at * step :] for at in range(length)))):
                    row[columns[gram]] += 1
    factors = np.ones(counts.shape[1], np.float32)
    factors[list(ngram_indexes)] = weights if weights and mode != "TF" else 1
    return ((counts > 0 if mode == "IDF" else counts) * factors).reshape(*x.shape[:-1], counts.shape[1])


@operator("ImageDecoder", since=20, eager=True)
def image_decoder(encoded: np.ndarray, *, pixel_format: Literal["RGB", "BGR", "Grayscale"] = "RGB") -> np.ndarray:
    """What cannot be decoded gives an empty image, as the standard asks."""
    try:
        from PIL import Image
    except ImportError as error:
        raise Unsupported("decoding images needs Pillow: pip install pillow") from error
    grey, formats = pixel_format == "Grayscale", ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")
    try:
        image = Image.open(io.BytesIO(encoded.tobytes()), formats=formats).convert("L" if grey else "RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return np.zeros((0, 0, 1 if grey else 3), np.uint8)
    return np.atleast_3d(np.asarray(image))[..., :: -1 if pixel_format == "BGR" else 1].copy()
