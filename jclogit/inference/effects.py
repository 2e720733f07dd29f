"""Contrasts that move one column of the data through all of a formula's terms and offsets."""

from collections.abc import Mapping, Sequence
from itertools import product, repeat
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jclogit.aliases import Column
from jclogit.data.coding import Coding, summed_offsets
from jclogit.data.matrix import eps_of
from jclogit.data.table import History, Table, no_such_column
from jclogit.errors import ExtrapolationWarning, listing, warn
from jclogit.formula.design import Design
from jclogit.formula.expressions import LAG_FUNCTIONS, Expression
from jclogit.formula.terms import Term


class Effect(NamedTuple):
    """`matrix @ params + offset`. Rows of `matrix` are NaN where no stratum identifies them."""

    matrix: np.ndarray
    offset: np.ndarray
    index: pd.Index
    reference: Any
    notes: dict[str, object]  # further columns of the table


class Scenarios(NamedTuple):
    """The terms and offsets that read one column, on rows that are made up."""

    design: Design
    name: str
    terms: list[Term]
    offsets: list[Expression]

    @classmethod
    def of(cls, coding: Coding, name: str) -> "Scenarios":
        design = _design_with(coding, name)
        terms = [
            t for t in design.terms if any(name in v.expression.exposures for v in t.variables)
        ]
        offsets = [x for x in design.formula.offsets if name in x.exposures]
        if not (terms or offsets):
            raise ValueError(
                f"{name} has no effect of its own: it is only a time or a random slope."
            )
        if lagged := [x.text for x in offsets if LAG_FUNCTIONS.intersection(x.calls)]:
            raise ValueError(
                f"{name} cannot be followed through the lag in the offset {lagged[0]}."
            )
        return cls(design, name, terms, offsets)

    @property
    def columns(self) -> np.ndarray:
        return np.array([j for t in self.terms for j in self.design.term_columns[t.name]], int)

    @property
    def others(self) -> list[str]:
        """The columns that its effect depends on."""
        read = {key for x in self._expressions for key in x.exposures}
        return sorted(read & self.design.scope.columns - {self.name})

    @property
    def lags(self) -> range:
        """Those that the terms can reach."""
        each = [
            [own["lags"] for own in v.state.values() if "lags" in own]
            for term in self.terms
            for v in term.variables
        ]
        first = min((sum(min(0, *x) for x in calls) for calls in each), default=0)
        return range(first, 1 + max((sum(max(0, *x) for x in calls) for calls in each), default=0))

    def coded(self, rows: Mapping[str, Any], lag: Any = None, reference: Any = None) -> np.ndarray:
        """The columns that move, then the offset.

        Each row has had its values at every lag. With a `lag` for each, it had the `reference` at
        all the others.
        """
        frame, lags = pd.DataFrame(rows), np.array(self.lags)
        count, at = len(frame), np.tile(lags, len(frame))
        frame = frame.take(each := np.repeat(np.arange(count), len(lags))).reset_index(drop=True)
        if lag is not None:
            frame[self.name] = [
                x if k else reference for x, k in zip(frame[self.name], at == np.asarray(lag)[each])
            ]
        for key in self.design.scope.columns_of(self._expressions):
            if key not in frame:  # a time or a series' name, for which the history stands
                frame[key] = getattr(self.design.examples.get(key), "typical", 0)
        table = Table(frame)
        table.history = History(-at, each)
        return self.on(table)[at == 0]

    def on(self, table: Table, left_out: np.ndarray | None = None) -> np.ndarray:
        """Likewise for real rows."""
        offset = summed_offsets([0, *self.design.offsets(table, self.offsets)], table.rows)
        columns = self.design.matrix(table, self.terms, left_out).dense().T
        return np.column_stack([columns, np.asarray(offset)])

    def at(self, value: Any, table: Table) -> Table:
        """The same rows, had they always had that value."""
        read = {x: table.original(x) for x in self.design.scope.columns_of(self._expressions)}
        return Table(read | {self.name: [value] * table.rows})

    def is_identified(self, values: Sequence[Any], reference: Any) -> np.ndarray:
        """Return whether strata compare each of `values` with `reference`, directly or not."""
        return self.design.comparability.is_comparable(self.name, values, repeat(reference))

    def is_linear(self) -> bool:
        example = self.design.examples[self.name]
        if not example.is_number:
            return False
        points = np.array([0, 1, *example[:3], *example.spread], float)
        typical = {key: self.design.examples[key] for key in self.others}
        others = {key: x.levels[:20] if x.levels else x[:3] for key, x in typical.items()}
        try:
            f = self.coded(_grid({self.name: points} | others)).reshape(len(points), -1)
        except ValueError:  # as beyond a B-spline's boundary
            return False
        with np.errstate(invalid="ignore"):
            line = np.outer(points, f[1] - f[0])
            return bool((abs(f - f[0] - line) <= 1e-7 * (abs(line) + abs(f[0]) * 1e-6)).all())

    def plain_reference(self) -> Any:
        """A factor's reference level, or 0 for a column of 0 and 1."""
        if levels := self.design.levels(self.name):
            return levels[0]
        if not self.design.examples[self.name].is_binary:
            raise ValueError(f"Say which value of {self.name} to compare with, as reference=.")
        return 0

    @property
    def _expressions(self) -> list[Expression]:
        return [*(v.expression for term in self.terms for v in term.variables), *self.offsets]


def effect(
    coding: Coding,
    name: str,
    values: Any,
    reference: Any,
    at: Mapping[str, Column],
    lag: int | Sequence[int] | None = None,
) -> Effect:
    design, scenarios = _design_with(coding, name, *at), Scenarios.of(coding, name)
    if unset := [x for x in scenarios.others if x not in at]:
        raise ValueError(
            f"The effect of {name} depends on {listing(unset)}. Choose values, as in "
            f"at={{{unset[0]!r}: [...]}}."
        )
    if lag is not None and not (len(scenarios.lags) > 1 and np.isin(lag, scenarios.lags).all()):
        first, last = scenarios.lags[0], scenarios.lags[-1]
        raise ValueError(
            f"The model has {name} at {f'lags {first} to {last}' if first < last else 'no lag'}."
        )

    example, curved = design.examples[name], False
    if (levels := design.levels(name)) is not None:
        reference = levels[0] if reference is None else reference
        values = [level for level in levels if level != reference] if values is None else values
    elif (curved := not scenarios.is_linear()) and reference is None:
        reference = example.typical
        others = [x for x in dict.fromkeys(example.spread) if x != reference]
        others = others or [x for x in (example.least, example.greatest) if x != reference]
        values = others if values is None else values
    else:
        reference = 0 if reference is None else reference
        values = reference + 1 if values is None else values
    lag_name = "lag" if "lag" not in (name, *at) else "lag "
    chosen = _grid({name: values, **at} | ({} if lag is None else {lag_name: lag}))
    with np.errstate(invalid="ignore"):
        change = scenarios.coded(chosen, chosen.get(lag_name), reference)
        change -= scenarios.coded(chosen.assign(**{name: reference}))
    if not np.isfinite(change).all():
        raise ValueError(
            f"A term is not defined at these values of {name}. Choose values and reference."
        )
    matrix = np.zeros((len(chosen), len(design.names)))
    matrix[:, scenarios.columns] = change[:, :-1]
    is_identified = scenarios.is_identified(chosen[name], reference)
    matrix[~is_identified] = np.nan
    change[~is_identified] = np.nan
    watched = [(key, chosen[key]) for key in scenarios.others]
    watched += [(name, chosen[name]), (name, reference)] if curved else []
    beyond = _beyond(design, watched, len(chosen))
    notes = {"reference": reference, "extrapolated": beyond} if curved else {}
    return Effect(matrix, change[:, -1], chosen.set_index(list(chosen)).index, reference, notes)


def span(coding: Coding, name: str) -> tuple[float, float, float]:
    if not (example := _design_with(coding, name).examples[name]).is_number:
        raise ValueError(f"{name} is a factor or a date, not a number.")
    low, middle, high = np.array(example[:3], float).tolist()
    return low, middle, high


def _grid(given: Mapping[str, Any]) -> pd.DataFrame:
    each = ([x] if np.ndim(x) == 0 else list(x) for x in given.values())
    return pd.DataFrame(list(product(*each)), columns=list(given))


def _beyond(design: Design, watched: list[tuple[str, Any]], count: int) -> np.ndarray:
    """The rows that reach outside the fitted data."""
    rows, found = np.zeros(count, bool), {}
    for name, values in watched:
        if design.examples[name].is_number:
            low, _, high = span(design, name)
            # A bound that was stored in float32 differs from the number that the user types.
            tolerance = 8 * eps_of(np.asarray(design.examples[name].typical).dtype)
            outside = np.asarray(
                (values < low - tolerance * abs(low)) | (values > high + tolerance * abs(high))
            )
            if outside.any():
                rows, found[name] = rows | outside, f"{name} ({low:g} to {high:g})"
    if found:
        warn(
            f"This goes beyond the fitted range of {listing(found.values())}.", ExtrapolationWarning
        )
    return rows


def _design_with(coding: Coding, *names: str) -> Design:
    if not isinstance(coding, Design):
        raise ValueError("This needs a formula fit. With arrays, use contrast().")
    if removed := listing(coding.removed_columns.intersection(names)):
        raise ValueError(
            f"The values of {removed} could identify the fitted rows, and this result was kept "
            "without its data. Use contrast() on the coefficients."
        )
    if unknown := [name for name in names if name not in coding.examples]:
        raise ValueError("Among the model's terms: " + no_such_column(unknown[0], coding.examples))
    return coding
