"""Models side by side, as a paper shows them."""

from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jclogit.aliases import DataFrame, Name
from jclogit.checks import suggesting, whole_number
from jclogit.errors import JclogitWarning, listing, warn
from jclogit.inference import wald
from jclogit.inference.combinations import Combinations
from jclogit.report import tables
from jclogit.report.estimated import Estimated, Sample, Terms
from jclogit.report.scores import Scores, check_score_keys, read_trend
from jclogit.report.summary import number

if TYPE_CHECKING:
    from jclogit.report.lines import Entry

REFERENCE = "1 (reference)"
_TREND, _DIFFERENCE = "p for trend", "p for difference"
_ALL = ("", "All")

Key = tuple[Name, str]  # a term, and a level
Cells = dict[Key, str]


class RatioCell(str):
    """A cell's text, with the unrounded ratio and limits that it shows.

    The numbers belong to the cell, so they follow it through any slicing, sorting or renaming.
    """

    ratio: np.ndarray


class _Column(NamedTuple):
    model: Estimated
    entries: "dict[Name, Entry]"


@suggesting
def table(
    models: Estimated | Mapping[str, Estimated],
    *,
    terms: Terms = None,
    labels: Mapping[Name, str] | None = None,
    trend: Name | list[Name] | Mapping[Name, Scores] = None,
    by: str | None = None,
    subgroups: bool = False,
    alpha: float = 0.05,
    digits: int = 2,
) -> DataFrame:
    """A data frame of text, with each level's cases and controls, and each model's ratios.

    Args:
        models: A result or a pool, or a dict of them by the names of their columns.
        terms: The terms to show, in order; all by default.
        labels: Other words for terms, variables and levels.
        trend: Factors to test for a trend, whose levels are numbers or the intervals of `cut`; or a
            dict of scores, as in `{"dose": {"low": 5, "high": 20}}`. A level with no score is left
            out of the trend.
        by: A factor that terms interact with. Each of its levels gets its counts and a column,
            and each such term a test of their difference.
        subgroups: Whether the models were fitted to separate strata. Each term then gets that test.
        alpha: 0.05 for 95% intervals.
        digits: After the decimal point.

    Returns:
        A row for each level of each term, which `plots.forest` can draw.
    """
    import pandas as pd

    from jclogit.report import lines

    models = {"Ratio": models} if isinstance(models, Estimated) else models
    if not (
        isinstance(models, Mapping)
        and models
        and all(isinstance(x, Estimated) for x in models.values())
    ):
        raise TypeError("table takes a result, or a dict such as {'Crude': a, 'Adjusted': b}.")
    if subgroups and (by is not None or len(models) < 2):
        raise ValueError("subgroups=True compares several models, and by= one model's subgroups.")
    digits, samples = whole_number("digits", digits, 1), {k: x._sample() for k, x in models.items()}
    same = _compare(samples, subgroups)
    scores = dict(trend) if isinstance(trend, Mapping) else dict.fromkeys(_listed(trend))
    body, counted, seen = dict[str, Cells](), dict[str, dict[str, Cells]](), list["Entry"]()
    for name, model in models.items():
        found = lines.entries(model._estimates, samples[name].sums, by)
        columns = [_Column(model, own) for own in found.values()]
        seen += [entry for column in columns for entry in column.entries.values()]
        overall = lines.entries(model._estimates, samples[name].sums, None)[None]
        counted[name] = dict(_counts(_Column(model, overall), samples[name]))
        own = f"{name}, " * (len(models) > 1)
        for level, column in zip(found, columns):
            body[name if by is None else f"{own}{level}"] = _ratios(column, scores, alpha, digits)
            if by is not None:
                counted[name] |= _count_subgroup(column, level)
        if by is not None:
            body[own + _DIFFERENCE] = _differences(columns, independent=False)
    if subgroups:
        each = [_Column(x, lines.entries(x._estimates, None, None)[None]) for x in models.values()]
        body[_DIFFERENCE] = _differences(each, independent=True)

    counts, order = _merged(counted, same), [entry.term for entry in seen]
    order = order if terms is None else [x for name in _listed(terms) for x in _terms(name, seen)]
    if untested := [x for x in scores if not any(e.answers_to(x) and e.is_factor for e in seen)]:
        factors = listing(dict.fromkeys(repr(entry.term) for entry in seen if entry.is_factor))
        raise ValueError(
            f"A trend needs a factor that is a term, and {listing(untested)} is not. The factors "
            f"are: {factors or 'none'}."
        )
    for term, given in scores.items():
        check_score_keys([entry for entry in seen if entry.answers_to(term)], given)
    keys = list(dict.fromkeys(key for cells in body.values() for key in cells))
    keys = [
        key
        for term in dict.fromkeys(order)
        for key in sorted((k for k in keys if k[0] == term), key=lambda k: k[1] == _TREND)
    ]
    titles = {entry.term: entry.title(labels or {}) for entry in seen}
    if shared := counts.keys() & body.keys():
        raise ValueError(f"The table has a column {listing(shared)} of its own. Rename that model.")
    texts = {k: [x.get(key, "") for key in (*keys, _ALL)] for k, x in (counts | body).items()}
    frame = pd.DataFrame(texts, dtype=object)  # a string dtype would drop the cells' numbers
    words = {str(key): word for key, word in (labels or {}).items()}
    rows = [(_as_text(titles[term]), _as_text(words.get(level, level))) for term, level in keys]
    frame.index = pd.MultiIndex.from_tuples([*rows, ("All", "")], names=["term", "level"])
    kinds = {
        tables.ratio_name(x._estimates.coding.counts).replace("_", " ") for x in models.values()
    }
    title = f"{' or '.join(sorted(kinds)).capitalize()} ({100 * (1 - alpha):g}% interval)"
    return frame.rename(columns=_as_text).rename_axis(columns=title)


def spell(ratio: np.ndarray, digits: int) -> str:
    """`2.31 (1.40 to 3.82)`."""
    width = float(ratio[2]) - float(ratio[1])
    while digits < 6 and 0 < width < 10.0**-digits:  # or the limits would look equal
        digits += 1
    value, low, high = (_figure(x, digits) for x in ratio)
    return f"{value} ({low} to {high})" if low and high else value or "not estimable"


def _build_cell(text: str, ratio: np.ndarray) -> RatioCell:
    cell = RatioCell(text)
    cell.ratio = ratio
    return cell


def _figure(x: float, digits: int) -> str:
    return (
        "∞"
        if x == np.inf
        else f"{x:.{digits}f}"
        if 0.5 <= x * 10**digits < 1e7
        else number(x, digits)
    )


def _compare(samples: Mapping[str, Sample], subgroups: bool) -> bool:
    """Whether all the models used the same rows."""
    for (a, first), (b, second) in combinations(samples.items(), 2):
        shared = first.shared_rows(second)
        if subgroups and shared:
            raise ValueError(
                f"{a} and {b} share {shared:,} rows or labels of rows, so their difference cannot "
                "be tested. Fit each with subset=, or fit an interaction and pass by=."
            )
        same = first.tally[:3] == second.tally[:3] and shared in (None, first.shared_rows(first))
        if not (same or subgroups):
            warn(
                f"{a} and {b} used different rows, {first.tally.rows:,} and {second.tally.rows:,}. "
                "To compare like with like, refit both with subset=a.used & b.used.",
                JclogitWarning,
            )
            return False
    return not subgroups


def _counts(column: _Column, sample: Sample) -> Iterator[tuple[str, Cells]]:
    sums = sample.sums
    totals = sample.totals if sums is None else sums[:2, -1]
    for k, (title, total) in enumerate(zip(_get_count_titles(column.model), totals)):
        cells: Cells = {_ALL: f"{round(total):,}"}
        for term, entry in column.entries.items():
            if entry.counts is not None:
                cells |= {(term, x): f"{round(n):,}" for x, n in zip(entry.levels, entry.counts[k])}
        yield title, cells


def _count_subgroup(column: _Column, level: Name) -> dict[str, Cells]:
    """Return the counts within one level of `by`, as far as the model's columns determine them."""
    result: dict[str, Cells] = {}
    for index, title in enumerate(_get_count_titles(column.model)):
        for term, entry in column.entries.items():
            assert entry.counts is not None and entry.totals is not None
            keys = [*((term, label) for label in entry.levels), _ALL]
            for key, count in zip(keys, [*entry.counts[index], entry.totals[index]]):
                if not np.isnan(count):
                    result.setdefault(f"{level}: {title}", {})[key] = f"{round(count):,}"
    return result


def _get_count_titles(model: Estimated) -> list[str]:
    return ["Events"] if model._estimates.coding.counts else ["Cases", "Controls"]


def _merged(counted: dict[str, dict[str, Cells]], same: bool) -> dict[str, Cells]:
    """One set of counts, if the models used the `same` rows and agree on them."""
    shared = dict[str, Cells]()
    for title, cells in (pair for own in counted.values() for pair in own.items()):
        known = shared.setdefault(title, {})
        same &= all(known.setdefault(key, count) == count for key, count in cells.items())
    each = ((f"{name}: {title}", x) for name, own in counted.items() for title, x in own.items())
    return shared if same else dict(each)


def _ratios(column: _Column, scores: Mapping[Name, Scores], alpha: float, digits: int) -> Cells:
    model, estimates, cells = column.model, column.model._estimates, Cells()
    for term, entry in column.entries.items():
        if entry.curve:
            cells[term, ""] = _p(wald.term_test(estimates, entry.curve).pvalue, "p ")
            continue
        rows = Combinations.of(
            estimates, entry.matrix, np.zeros(len(entry.matrix)), entry.by_name, quiet=True
        )
        rows = rows._replace(profile=model._profile_for(None))
        with np.errstate(over="ignore"):
            ratios = np.exp(np.column_stack([rows.estimate, rows.limits(alpha)]))
        for level, ratio, row in zip(entry.levels, ratios, entry.matrix):
            if row.any():
                cells[term, level] = _build_cell(spell(ratio, digits), ratio)
            else:
                cells[term, level] = _build_cell(REFERENCE, np.array([1, np.nan, np.nan]))
        requested = [x for name, x in scores.items() if entry.answers_to(name)]
        if entry.is_factor and requested:
            pvalue = model._test_trend(read_trend(entry, requested[0]))
            cells[term, _TREND] = _p(pvalue) or "not estimable"
    return cells


def _differences(columns: list[_Column], independent: bool) -> Cells:
    """For each term, the Wald test that its log ratios are the same in every column."""
    cells = Cells()
    for term, entry in columns[0].entries.items():
        each = [column.entries.get(term) for column in columns]
        if entry.curve or any(x is None or not x.is_like(entry) for x in each):
            continue
        matrices = [x.matrix[entry.matrix.any(1)] for x in each if x]
        fits = [column.model._estimates for column in columns]
        if not all(x.finite_rows(rows, entry.by_name).all() for x, rows in zip(fits, matrices)):
            continue
        if independent:
            test = wald.between_fits(list(zip(fits, matrices)))
        else:
            steps = np.vstack([x - matrices[0] for x in matrices[1:]])
            test = wald.wald_test(fits[0], steps[steps.any(1)])
        cells[term, entry.levels[0]] = _p(test.pvalue)
    return cells


def _p(p: float, name: str = "") -> str:
    if np.isnan(p):
        return ""
    return f"{name}<{' ' * bool(name)}0.001" if p < 0.001 else f"{name}{'= ' * bool(name)}{p:.3f}"


def _terms(name: Name, entries: "list[Entry]") -> list[Name]:
    if not (found := [entry.term for entry in entries if entry.answers_to(name)]):
        known = listing(dict.fromkeys(entry.term for entry in entries))
        raise ValueError(f"There is no term {name!r}, only {known}.")
    return found


def _listed(names: Name | list[Name]) -> list[Name]:
    return [] if names is None else list(names) if isinstance(names, list | tuple) else [names]


def _as_text(label: object) -> str:
    """A spreadsheet would run a cell that starts with one of these as a formula."""
    text = str(label)
    return f" {text}" if text.startswith(("=", "+", "-", "@")) else text
