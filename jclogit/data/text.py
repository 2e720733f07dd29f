"""Text as people type it. Everything here works on distinct values, not on rows."""

import re
import string
import unicodedata
from collections.abc import Collection, Iterable
from itertools import chain, islice
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jclogit.data.labels import check_float_precision

# No text at all, and Stata's missing values.
BLANKS = ["", ".", *(f".{letter}" for letter in string.ascii_lowercase)]
_LOOKS_NUMERIC = r"[\s'(<>=~$€£+−-]*[.,]?\d[\d\s.,'’]*([eE][-+]?\d+)?[\s%$€£)-]*"
_SHORT_NUMBER = r"^[-+]?(\d{1,15}\.?\d{0,15}|\.\d{1,15})$"

_DATE = (
    r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(?:\d\d)?|\d\d?/\d{4}"
    r"|\d\d?[- ]?[A-Za-z]{3}[- ]?\d\d(?:\d\d)?|[A-Za-z]{3,9} \d\d?,? \d{4})(?:$|[ T:])"
)
_SPACE_REPLACEMENTS = dict.fromkeys("\u00a0\u2007\u202f", " ") | dict.fromkeys(
    "\u200b\u2060\ufeff", ""
)
# What a probable variant of a label may have, its pattern, and the replacement.
_SPELLING_FOLDS = (
    (("  ", "\t", "\n"), r"\s+", " "),
    ("‘’`", "[‘’`]", "'"),
    ("“”", "[“”]", '"'),
    ("‐–—−", "[‐–—−]", "-"),
    ((".0\0", ".\0", '"'), r'^(-?\d+)\.0$|^"|[."]$', r"\1"),
)


def _join_texts(texts: pa.Array) -> str:
    """Return all `texts`, each followed by NUL. One string is far quicker to search than many."""
    known = texts.drop_null()
    rows = pa.LargeListArray.from_arrays([0, len(known)], known)
    return pc.binary_join(rows, pa.scalar("\0", texts.type))[0].as_py() + "\0"


def tidy(texts: pa.Array) -> pa.Array:
    """Compose accents, replace no-break spaces, trim whitespace, and make blank text null."""
    if not pc.all(pc.string_is_ascii(texts), min_count=0).as_py():
        joined = _join_texts(texts)
        for character, replacement in _SPACE_REPLACEMENTS.items():
            if character in joined:
                texts = pc.replace_substring(texts, character, replacement)
        if not unicodedata.is_normalized("NFC", joined):
            encoded = texts.dictionary_encode()
            composed = [unicodedata.normalize("NFC", x) for x in encoded.dictionary.to_pylist()]
            texts = pa.array(composed, texts.type).take(encoded.indices)
    if pc.any(pc.ends_with(texts, "\0")).as_py():  # the padding of fixed-width exports
        texts = pc.utf8_rtrim(texts, "\0")
    texts = pc.utf8_trim_whitespace(texts)
    if (pc.min(pc.binary_length(texts)).as_py() or 0) > 2:
        return texts
    return pc.if_else(pc.is_in(texts, pa.array(BLANKS, texts.type)), None, texts)


def tidy_objects(values: np.ndarray) -> np.ndarray:
    """Apply `tidy` to the text among other objects. Bytes are opaque, unless all are printable."""
    kinds = set(map(type, values.flat))
    stata = tuple(kind for kind in kinds if kind.__name__ == "StataMissingValue")
    if not stata and not any(issubclass(kind, str | bytes | tuple) for kind in kinds):
        return values
    result = np.array(values, object)
    flat = result.reshape(-1)
    is_text = np.array([isinstance(x, str) for x in flat])
    flat[is_text] = tidy(pa.array(flat[is_text], pa.string())).to_numpy(zero_copy_only=False)
    flat[[isinstance(x, stata) for x in flat]] = None
    binary = [k for k, x in enumerate(flat) if isinstance(x, bytes)]
    is_printable = all(flat[k].isascii() and flat[k].decode().isprintable() for k in binary)
    for k in binary:
        flat[k] = (flat[k].strip() if is_printable else flat[k]) or None
    if tuples := [k for k, x in enumerate(flat) if isinstance(x, tuple)]:
        parts = iter(tidy_objects(np.fromiter(chain.from_iterable(flat[tuples]), object)))
        for k in tuples:
            own = tuple(islice(parts, len(flat[k])))
            flat[k] = None if any(x is None or x is pd.NA or x != x for x in own) else own
    return flat.reshape(values.shape)


def as_levels(given: Any) -> Any:
    """What an expression matches with a column, spelled as the column's text is."""
    if isinstance(given, str):
        if (level := tidy(pa.array([given]))[0].as_py()) is None:
            raise ValueError(
                f"{given!r} counts as missing. Find it with x.isna(), or recode it with x.fillna()."
            )
        return level
    if isinstance(given, dict):
        return {as_levels(key): x for key, x in given.items()}
    if isinstance(given, list | tuple | set) or getattr(given, "ndim", 0) == 1:
        if isinstance(given, pd.Series):
            return given
        return list(map(as_levels, given)) if any(isinstance(x, str) for x in given) else given
    return given


def tidy_levels(values: pd.Categorical) -> pd.Categorical:
    """Normalize the levels of `values`, and merge those that become equal."""
    codes, levels = _merged(values.codes, values.categories)
    if levels is values.categories:
        return values
    result = pd.Categorical.from_codes(codes, levels, values.ordered)
    was_sorted = values.categories.is_monotonic_increasing and not values.ordered
    return result.reorder_categories(levels.sort_values()) if was_sorted else result


def _merged(codes: np.ndarray, levels: pd.Index) -> tuple[np.ndarray, pd.Index]:
    """Levels that become the same merge, in the place of the first."""
    kind = pd.api.types.infer_dtype(levels)
    if levels.dtype.kind == "f" and (levels.dtype != np.float64 or levels.hasnans):
        cleaned = widen_floats(levels.to_numpy(get_float_dtype(levels), na_value=np.nan))
    elif kind == "string":
        before = _format_labels(levels)
        if (after := tidy(before)).equals(before):
            return codes, levels
        cleaned = after.to_pandas()
    elif kind == "decimal":
        cleaned = np.array([None if x.is_nan() else x for x in levels], object)
    elif kind.startswith(("mixed", "bytes")):
        cleaned = tidy_objects(np.asarray(levels, object))
    else:
        return codes, levels
    new, merged = pd.factorize(cleaned)
    return np.append(new, -1)[codes], pd.Index(merged, tupleize_cols=False)


def _format_label(label: object) -> str:
    if isinstance(label, bytes):
        return label.decode(errors="backslashreplace")
    return str(label).removesuffix(" 00:00:00")  # A date is its midnight.


def _format_labels(labels: pd.Index) -> pa.Array:
    is_text = labels.inferred_type == "string"
    texts = pa.array(labels if is_text else list(map(_format_label, labels)), pa.large_string())
    return texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts


def get_float_dtype(values: Any) -> np.dtype:
    """Return the NumPy dtype of floats, which may have a pandas extension dtype."""
    return getattr(values.dtype, "numpy_dtype", values.dtype)


def widen_floats(values: np.ndarray) -> np.ndarray:
    """Convert to float64 by the shortest decimal, so that a float32 of 0.1 is still 0.1."""
    widened = values.astype(np.float64)
    if values.dtype.itemsize < 8:
        is_fraction = widened != np.floor(widened)
        widened[is_fraction] = values[is_fraction].astype(str).astype(np.float64)
    return widened


def factorize(
    values: np.ndarray | pd.api.extensions.ExtensionArray, name: str
) -> tuple[np.ndarray, pd.Index]:
    """Return each value's code, or -1, and the normalized values in their order of appearance."""
    if values.dtype == object and pd.api.types.infer_dtype(values).startswith("mixed"):
        values = tidy_objects(np.asarray(values))
    try:
        codes, found = pd.factorize(values)
    except (TypeError, pa.ArrowNotImplementedError):
        raise ValueError(
            f"{name} holds lists or structs, which cannot be labels. Give each field a column of "
            "its own, as in strata(site, set)."
        ) from None
    found = found.categories.take(found.codes) if isinstance(found, pd.Categorical) else found
    levels = pd.Index(found, tupleize_cols=False)
    check_float_labels(levels, name)
    return _merged(codes, levels)


def check_float_labels(labels: pd.Index, name: str) -> None:
    """Apply `check_float_precision` to the floats among distinct `labels` of any dtype."""
    if labels.dtype.kind == "f":
        check_float_precision(labels.to_numpy(get_float_dtype(labels), na_value=np.nan), name)
    elif labels.dtype == object and labels.inferred_type.startswith(("floating", "mixed")):
        parts = [x for label in labels for x in (label if isinstance(label, tuple) else [label])]
        for float_type in (float, np.float32):
            check_float_precision(np.array([x for x in parts if isinstance(x, float_type)]), name)


def encode_numeric_text(values: Iterable[object]) -> np.ndarray:
    """Return integers that are equal where labels are, or where they spell the same number."""
    labels = pd.Index(values, tupleize_cols=False)
    if labels.inferred_type == "bytes":
        return pd.factorize(labels)[0]
    texts = _format_labels(labels)
    numeric = pc.match_substring_regex(texts, _SHORT_NUMBER)
    numeric = pc.and_(numeric, pc.less(pc.binary_length(texts), 16)).to_numpy(zero_copy_only=False)
    keys = np.empty(len(texts), int)
    keys[numeric] = -1 - pd.factorize(texts.filter(numeric).cast(pa.float64()).to_numpy())[0]
    keys[~numeric] = pd.factorize(labels[~numeric])[0]
    return keys


def fold_spelling(labels: Iterable[object]) -> pa.Array:
    """Return text that is equal for labels that are probably one label, typed in several ways.

    They may differ in case, type, character width, inner spaces, the style of an apostrophe or a
    dash, a final period, or quotes, or as 1 and 1.0 do.
    """
    texts, joined = _fold_marks(_format_labels(pd.Index(labels, tupleize_cols=False)))
    return pc.ascii_lower(texts) if joined.isascii() else pc.utf8_lower(texts)


def _fold_marks(texts: pa.Array) -> tuple[pa.Array, str]:
    """Apply every fold but that of case. Also return all the characters, as one string."""
    joined = _join_texts(texts)
    if not unicodedata.is_normalized("NFKC", joined):
        texts = pa.array([unicodedata.normalize("NFKC", x) for x in texts.to_pylist()], texts.type)
        joined = _join_texts(texts)
    for marks, pattern, replacement in _SPELLING_FOLDS:
        if any(mark[0] in joined and mark in joined for mark in marks):
            texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts, joined


def find_spelling_variants(labels: pd.Index) -> tuple[object, object] | None:
    """Return two of the distinct `labels` that are probably one label, or None."""
    kind = labels.inferred_type
    if kind not in ("string", "date") and not kind.startswith("mixed"):
        return None
    texts = _format_labels(labels)
    folded, joined = _fold_marks(texts)
    if not joined.isascii():
        folded = pc.utf8_lower(folded)
    elif any(x in joined and x.lower() in joined for x in string.ascii_uppercase):
        folded = pc.ascii_lower(folded)
    if kind == "string" and folded.equals(texts):
        return None
    encoded = folded.dictionary_encode()
    if len(encoded.dictionary) == len(labels):
        return None
    codes = np.asarray(encoded.indices)
    first, second = labels[codes == np.bincount(codes).argmax()][:2]
    return first, second


def refuse_twins(labels: Iterable[object], name: str, is_factor: bool = True) -> None:
    """Raise if two distinct `labels`, or levels of a factor, differ only in spelling."""
    variants = find_spelling_variants(pd.Index(labels, tupleize_cols=False))
    if variants is None:
        return
    first, second = variants
    merge = "correct one"
    separate = "use x.map(repr, na_action='ignore')"
    if isinstance(first, str) and isinstance(second, str):
        separate = "use x.str.encode('utf-8'), in a formula too, which compares them exactly"
        if first.lower() == second.lower():
            merge += ", or use I(x.str.lower())"
    if is_factor:
        separate = "list all the levels, as in C(x, levels=[...])"
    raise ValueError(
        f"{name} has both {first!r} and {second!r}. If they are the same, {merge}. If they "
        f"differ, {separate}."
    )


def check_zero_padding(labels: pd.Index, name: str) -> None:
    """Raise if two distinct `labels` are one integer with different numbers of leading zeros."""
    if labels.inferred_type != "string" or not labels.str.startswith("0").any():
        return
    digits = labels[labels.str.isdigit()]
    values = digits.str.lstrip("0")
    if values.has_duplicates:
        first, second = digits[values == values[values.duplicated()][0]][:2]
        raise ValueError(
            f"{name} has both {first!r} and {second!r}. If they are the same, use as.numeric(x). "
            "If they differ, use x.str.encode('utf-8'), which compares them exactly."
        )


def refuse_other_spellings(levels: Iterable[object], named: Collection[str], name: str) -> None:
    """An expression that names one spelling of a level must name them all."""
    folded = {spelling.casefold(): spelling for spelling in named}
    for level in (level for level in levels if isinstance(level, str) and level not in named):
        if other := folded.get(level.casefold()):
            raise ValueError(
                f"The formula has {other!r}, and column {name} has {level!r}. If they are the "
                f"same, compare {name}.str.lower() with {other.lower()!r}. If they differ, name "
                f"both, as in ({name} == {other!r}) & ({name} != {level!r})."
            )


def check_alphabetical_order(levels: Iterable[object], bounds: Iterable[object], name: str) -> None:
    """Raise if a column's text and `bounds` are dates or numbers that sort in another order."""
    texts = pd.Index([x for x in (*levels, *bounds) if isinstance(x, str)], dtype="string")
    remedy = None
    if texts.str.match(_DATE).any():
        layouts = texts.str[:10].str.replace(r"\d", "9", regex=True).unique()
        if not any(all(map(f"9999{x}99{x}99".startswith, layouts)) for x in "-/."):
            remedy = (
                f"For dates, give their format, as in pd.to_datetime({name}, format='%d/%m/%Y')"
            )
    elif texts.str.match(_SHORT_NUMBER).all():
        is_consistent = texts.sort_values().astype(float).is_monotonic_increasing
        remedy = None if is_consistent else f"For numbers, compare as.numeric({name}) with a number"
    if remedy:
        raise ValueError(
            f"Column {name} is text such as {texts[0]!r}, so it would be compared alphabetically. "
            f"{remedy}. For alphabetical order, compare {name}.str.encode('utf-8') with bytes."
        )


def refuse_numbers(name: str, values: pd.Categorical) -> None:
    """A stray cell or a comma turns numbers into text, which would become a factor."""
    levels = values.categories.astype(str)
    numeric = np.asarray(levels.str.fullmatch(_LOOKS_NUMERIC))
    if (
        not numeric.any()
        or max(numeric.mean(), numeric[values.codes[values.codes >= 0]].mean()) < 0.5
    ):
        return
    stray = levels[pd.to_numeric(levels, errors="coerce").isna()]
    found, remedy = "is stored as text", f"For numbers, write as.numeric({name})"
    if len(stray):
        found, remedy = f"has the text {stray[0]!r}", _reading(levels[numeric]) or "Correct it"
    raise ValueError(
        f"Column {name} looks numeric but {found}. {remedy}; for a factor, write C({name}). If it "
        "is an identifier, put it in strata() or leave it out."
    )


def number_pattern(decimal: str, thousands: str | None) -> str:
    grouped = rf"|[1-9]\d{{0,2}}(?:{re.escape(thousands)}\d{{3}})+" if thousands else ""
    return rf"[-+]?(?:\d*{grouped})(?:{re.escape(decimal)}\d*)?(?:[eE][-+]?\d+)?".replace(
        "\\ ", " "
    )


def _reading(cells: pd.Index) -> str:
    """Each pair of marks under which all of these would be numbers."""
    ways, meanings = [], {".": "", ",": "the comma is a decimal comma"}
    for decimal, thousands in [
        (".", ","),
        (".", " "),
        (".", "'"),
        (",", None),
        (",", "."),
        (",", " "),
    ]:
        if cells.str.fullmatch(number_pattern(decimal, thousands)).all():
            if not cells.str.contains(thousands or decimal, regex=False).any():
                continue
            marks = {"decimal": decimal if decimal != "." else None, "thousands": thousands}
            given = {option: mark for option, mark in marks.items() if mark}
            meaning = [meanings[decimal], thousands and f"{thousands!r} groups thousands"]
            flags = " ".join(f'--{option} "{mark}"' for option, mark in given.items())
            keywords = ", ".join(f"{option}={mark!r}" for option, mark in given.items())
            ways.append(
                f"If {' and '.join(filter(None, meaning))}, read the file with {flags} "
                f"({keywords} in pandas)"
            )
    return ". ".join(ways)
