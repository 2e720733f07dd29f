"""Arrow tables and Parquet files, as the columns of the frame that was saved."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_TABLE_FORMAT_REMEDIES = {
    "_temporary": "It is from an unfinished Spark job: run the job again",
    "_delta_log": "It is a Delta Lake table: read it with that library, and save plain Parquet",
}


def series(column: pa.ChunkedArray | pa.Array, ordered: bool = True) -> pd.Series:
    """`ordered` says whether the order of a dictionary's levels was chosen, or just happened."""
    if pa.types.is_dictionary(column.type):
        column = _normalize_dictionary(column)
    exact = column.null_count and pa.types.is_integer(column.type)  # as floats they would round
    result = column.to_pandas(types_mapper=pd.ArrowDtype if exact else None)
    if result.dtype == "category" and not ordered:
        return result.cat.reorder_categories(result.cat.categories.sort_values())
    return result


def _normalize_dictionary(column: pa.ChunkedArray | pa.Array) -> pa.ChunkedArray:
    """Return signed indices into distinct values with no null or NaN, as pandas requires."""
    chunks = []
    for chunk in getattr(column, "chunks", [column]):
        values = chunk.dictionary
        if pa.types.is_string_view(values.type):
            values = values.cast(pa.large_string())
        levels = values.filter(pc.invert(pc.is_null(values, nan_is_null=True))).unique()
        indices = pc.index_in(values, levels).take(chunk.indices)
        chunks.append(pa.DictionaryArray.from_arrays(indices, levels, ordered=column.type.ordered))
    return pa.chunked_array(chunks) if chunks else column


class _Part(NamedTuple):
    name: str
    schema: pa.Schema
    rows: int
    read: Callable[[str], pa.ChunkedArray]
    keys: dict[str, str | None]  # from folders named key=value


class Source:
    """Columns are read on request, in a type that holds the values of every part."""

    def __init__(self, parts: list[_Part]) -> None:
        self._parts, self.rows = parts, sum(part.rows for part in parts)
        saved = [part.schema.pandas_metadata or {} for part in parts]
        self._saved = {x["field_name"]: x for each in saved for x in each.get("columns", ())}
        names = parts[0].schema.names
        names += dict.fromkeys(
            x for p in parts for x in (*p.schema.names, *p.keys) if x not in names
        )
        indexes = [x for metadata in saved for x in metadata.get("index_columns", ())]
        ranges = [x["name"] for x in indexes if isinstance(x, dict) and x["name"] is not None]
        self._range_names = [x for x in dict.fromkeys(map(str, ranges)) if x not in names]
        self.names = [x for x in (*names, *self._range_names) if not x.startswith("__index_level_")]
        self.index_names = [x for x in indexes if isinstance(x, str)] + self._range_names

    def has_lost_order(self, name: str) -> bool:
        """Whether an ordered categorical is stored only in the names of directories."""
        is_ordered = (self._saved.get(name, {}).get("metadata") or {}).get("ordered", False)
        return is_ordered and not any(name in part.schema.names for part in self._parts)

    @classmethod
    def of_table(cls, table: pa.Table) -> "Source":
        return cls([_Part("the table", table.schema, len(table), table.column, {})])

    @classmethod
    def of_parquet(cls, where: str | os.PathLike[str]) -> "Source":
        """A file, or a folder of them in the order of their names."""
        from pyarrow import parquet

        def read(path: Path, about: parquet.FileMetaData, name: str) -> pa.ChunkedArray:
            with path.open("rb") as file:
                return parquet.ParquetFile(file, metadata=about).read([name]).column(name)

        parts: list[_Part] = []
        for path in _list_files(Path(where)):
            try:
                with path.open("rb") as file:
                    opened = parquet.ParquetFile(file)
                    about, schema = opened.metadata, opened.schema_arrow
            except pa.ArrowInvalid as error:
                raise ValueError(
                    f"Cannot read {path} as Parquet; read other formats into a data frame. {error}"
                ) from None
            directories = path.relative_to(where).parts[:-1]
            pairs = (map(unquote, name.split("=", 1)) for name in directories if "=" in name)
            keys = {key: None if x == "__HIVE_DEFAULT_PARTITION__" else x for key, x in pairs}
            if parts and keys.keys() != parts[0].keys.keys():
                raise ValueError(
                    f"{parts[0].name} and {path} have different partition keys, so one may repeat "
                    "rows of the other. Move any copy elsewhere, or save all with the same keys."
                )
            parts.append(_Part(str(path), schema, about.num_rows, partial(read, path, about), keys))
        return cls(parts)

    def column(self, name: str) -> pd.Series:
        saved = self._saved.get(name, {})
        pieces = {
            part.name: self._read_part(part, name, key)
            for part, key in zip(self._parts, self._parse_keys(name, saved))
            if part.rows or not self.rows
        }
        categorical = saved.get("pandas_type") == "categorical"
        chosen = categorical or any(getattr(x.type, "ordered", False) for x in pieces.values())
        levels = _shared_levels(list(pieces.values()), name) if chosen else None
        categorical |= any(pa.types.is_dictionary(x.type) for x in pieces.values())
        result = series(_joined(pieces, name), ordered=False)
        del pieces
        pa.default_memory_pool().release_unused()
        if levels is not None:
            return result.astype("category").cat.set_categories(levels)
        return result.astype("category") if categorical else result

    def _read_part(self, part: _Part, name: str, key: pa.Scalar) -> pa.ChunkedArray:
        if name in part.schema.names:
            return part.read(name)
        if name not in self.index_names:
            return pa.chunked_array([pa.repeat(key, part.rows)])
        # pandas stores a RangeIndex as its bounds, in the metadata.
        for index in (part.schema.pandas_metadata or {}).get("index_columns", ()):
            if isinstance(index, dict) and str(index["name"]) == name:
                values = np.arange(index["start"], index["stop"], index["step"])
                if len(values) == part.rows:
                    return pa.chunked_array([values])
        raise ValueError(f"{part.name} lacks the values of the index {name}. Save with index=True.")

    def floats(self, name: str) -> Iterator[tuple[int, np.ndarray]] | None:
        """A column of plain float64 part by part, each with its first row; None for any other."""
        plain = self._saved.get(name, {}).get("pandas_type") != "categorical" and all(
            name in part.schema.names and part.schema.field(name).type == pa.float64()
            for part in self._parts
        )
        firsts = accumulate((part.rows for part in self._parts), initial=0)
        return zip(firsts, (part.read(name).to_numpy() for part in self._parts)) if plain else None

    def _parse_keys(self, name: str, saved: dict[str, Any]) -> pa.Array:
        """Type each part's partition key. It is a number only if it is written as numbers are."""
        texts = pa.array([part.keys.get(name) for part in self._parts], pa.string())
        if texts.null_count == len(texts):
            return pa.nulls(len(texts))
        if saved.get("pandas_type") in ("unicode", "object"):
            return texts
        for kind in (pa.int64(), pa.float64(), pa.bool_(), pa.date32()):
            with suppress(pa.ArrowInvalid):
                values = texts.cast(kind)
                typed = pd.Series(texts.drop_null()).str.lower().str.removesuffix(".0")
                if np.array_equal(typed, values.drop_null().cast(pa.string())):
                    return values
        zone = (saved.get("metadata") or {}).get("timezone", "UTC")
        for kind in (pa.timestamp("us"), pa.timestamp("ns"), pa.timestamp("ns", zone)):
            with suppress(pa.ArrowInvalid):
                return texts.cast(kind)
        return texts


def _list_files(root: Path) -> list[Path]:
    """List the data files under `root` in the order of their names, or `root` if it is a file."""
    from pyarrow import dataset, fs

    if not root.is_dir():
        return [root]
    options = {"filesystem": fs.LocalFileSystem(), "ignore_prefixes": ["."]}
    paths = []
    for path in map(Path, sorted(dataset.dataset(root.absolute(), pa.schema([]), **options).files)):
        relative = path.relative_to(root.absolute())
        reserved = [name for name in relative.parts if name[0] == "_" and "=" not in name]
        if not reserved:
            paths.append(root / relative)
        elif path.suffix in (".parquet", ".pq"):
            remedy = "If it is part of the data, remove the underscore; if not, move it elsewhere"
            raise ValueError(
                f"{root} has Parquet data in {reserved[0]}, which some programs read and others "
                f"skip. {_TABLE_FORMAT_REMEDIES.get(reserved[0], remedy)}."
            )
    if not paths:
        raise ValueError(f"There are no Parquet files in {root}.")
    return paths


def _shared_levels(pieces: list[pa.ChunkedArray], name: str) -> list[object] | None:
    """The order of the levels, if exactly one agrees with every part."""
    each = [x.dictionary for piece in pieces for x in piece.chunks if hasattr(x, "dictionary")]
    if not all(pa.types.is_dictionary(x.type) or x.type == pa.null() for x in pieces) or not each:
        return None
    if all(own.equals(each[0]) for own in each):
        return each[0].to_pylist()
    orders = {tuple(own.to_pylist()) for own in each}
    pairs = {pair for levels in orders for pair in pairwise(levels)}
    sorter = TopologicalSorter({level: () for levels in orders for level in levels})
    for before, after in pairs:
        sorter.add(after, before)
    with suppress(CycleError):
        if pairs.issuperset(pairwise(order := list(sorter.static_order()))):
            return order
    if any(getattr(x.type, "ordered", False) for x in pieces):
        raise ValueError(
            f"Column {name} is ordered, but its files do not settle the order of its levels. Save "
            "them all with the same categories."
        )
    return None


def _joined(pieces: dict[str, pa.ChunkedArray], name: str) -> pa.ChunkedArray:
    kinds = {x.type: part for part, x in pieces.items() if x.type != pa.null()}
    try:
        tables = [pa.table({name: _widened(x) if len(kinds) > 1 else x}) for x in pieces.values()]
        return pa.concat_tables(tables, promote_options="permissive").column(0)
    except pa.ArrowException:
        found = ", and ".join(f"{kind} in {part}" for kind, part in kinds.items())
        raise ValueError(f"Column {name} is {found}. Save it with one type.") from None


def _widened(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """In a type that Arrow will promote along with others of its kind."""
    if pa.types.is_dictionary(column.type):
        return column.cast(column.type.value_type)
    if pa.types.is_date(column.type):
        return column.cast(pa.timestamp("ms"))
    return column.cast(pa.int8()) if pa.types.is_boolean(column.type) else column
