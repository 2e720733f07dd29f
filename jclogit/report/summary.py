"""A fit's summary, as text and as HTML."""

import math
import textwrap
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

import numpy as np

from jclogit.data.study import describe_missing
from jclogit.errors import counted
from jclogit.estimation.estimates import Estimates, Record
from jclogit.estimation.messages import collect_warnings
from jclogit.estimation.reference import two_sided
from jclogit.inference import wald
from jclogit.inference.ratios import AtZero, is_ratio_accurate, ratio_test
from jclogit.report.tables import ratio_name

Rows = list[list[str]]


class Shown(NamedTuple):
    """The coefficients in a summary, with their tests and limits."""

    columns: list[int]
    statistics: np.ndarray
    limits: np.ndarray
    method: str


@dataclass(frozen=True)
class Summary:
    """Prints as text, and shows as tables in a notebook."""

    title: str
    facts: Rows
    tables: list[Rows]  # each starts with its header
    notes: list[str]

    def as_text(self) -> str:
        label = max(len(name) for name, _ in self.facts) + 3
        facts = "\n".join(name.ljust(label) + value for name, value in self.facts)
        notes = [textwrap.fill(note, 88) for note in self.notes]
        return "\n\n".join([self.title, facts, *map(_text_table, self.tables), *notes])

    def as_html(self) -> str:
        tables = [_html_table([], self.facts, "left")]
        tables += [_html_table(rows[0], rows[1:], "right") for rows in self.tables]
        notes = [f"<p>{escape(note)}</p>" for note in self.notes]
        # The classes keep MathJax from reading a $ in a column's name as mathematics.
        opening = '<div class="jclogit tex2jax_ignore mathjax_ignore">'
        return "\n".join(
            [opening, f"<p><b>{escape(self.title)}</b></p>", *tables, *notes, "</div>"]
        )

    __str__ = __repr__ = as_text
    _repr_html_ = as_html


def summarize(
    estimates: Estimates, record: Record, zero: AtZero, shown: Shown, alpha: float
) -> Summary:
    kind = "Poisson" if estimates.coding.counts else "logistic"
    correction = ", Firth's correction" if record.firth else ""
    correction += f", with {estimates.penalties}" if estimates.penalties else ""
    title = f"Conditional {kind} regression (exact likelihood{correction})"
    tables = [
        coefficients(estimates, shown, alpha),
        _smooths(estimates),
        format_spreads(*estimates.slopes.table(alpha), alpha) if estimates.slopes else [],
        _tests(estimates, record, zero),
    ]
    facts, notes = _facts(estimates, record, zero), _notes(estimates, record, shown.method)
    return Summary(title, facts, [rows for rows in tables if len(rows) > 1], notes)


def _facts(estimates: Estimates, record: Record, zero: AtZero) -> Rows:
    tally, cases = record.tally, "event" if estimates.coding.counts else "case"
    used = (counted(tally.rows, "row"), counted(tally.cases, cases), _strata(tally.strata))
    facts = [["Formula", estimates.coding.text]] if estimates.coding.text else []
    facts.append(["Used", "{}, {}, in {}".format(*used)])
    ranges = _range(record.sizes[:2], "row"), _range(record.sizes[2:], cases)
    facts.append(["Per stratum", ", ".join(ranges)])
    for name, count in (("Not in subset", record.excluded), ("No time at risk", record.idle)):
        facts += [[name, counted(count, "row")]] if count else []
    rows = counted(tally.rows_set_aside - record.idle, "row")
    aside = f"{rows}, in {_strata(tally.strata_set_aside)}"
    reason = "no event or one row" if estimates.coding.counts else "no case or no control"
    reason += ", or no weight" if record.weighted else ""
    facts.append(["Set aside", f"{aside} with {reason}" if tally.strata_set_aside else "nothing"])
    if record.sample_size != tally.rows:
        facts.append(["Weighted", counted(int(record.sample_size), "row")])
    name = "Log pseudo-likelihood" if estimates.errors.pseudo else "Log-likelihood"
    facts.append([name, f"{record.llf:.4f} (at zero: {zero.llf:.4f})"])
    if not (estimates.errors.pseudo or record.firth):
        facts.append(["AIC, BIC", "{:.2f}, {:.2f}".format(*record.criteria(estimates.parameters))])
    if estimates.coding.counts:
        facts.append(["Deviance", f"{2 * (record.saturated - record.llf):.2f}"])
    if slopes := estimates.slopes:
        moved = slopes.integral.moved
        check = "" if moved is None else f"; the last refinement moved {moved:.3f} standard errors"
        facts += [
            ["Groups", f"{slopes.group_count:,}"],
            ["Integral", slopes.integral.name + check],
        ]
    facts.append(["Standard errors", estimates.errors.description])
    facts.append(["Device", record.device])
    facts.append(
        [
            "Converged",
            f"{'yes' if record.converged else 'NO'}, after {counted(record.n_iter, 'step')}",
        ]
    )
    return facts


def _range(ends: tuple[int, ...], noun: str) -> str:
    return (f"{ends[0]:,} to " if ends[0] < ends[1] else "") + counted(ends[1], noun)


def _strata(count: int) -> str:
    return counted(count, "stratum", "strata")


def coefficients(estimates: Estimates, shown: Shown, alpha: float) -> Rows:
    params, bse, df = estimates.params, estimates.bse, estimates.df
    ratio, is_t = ratio_name(estimates.coding.counts).replace("_", " "), np.isfinite(df).any()
    level = f"{100 * (1 - alpha):g}% interval"
    rows = [["", "coef", "std err", *(["t", "df"] if is_t else ["z"]), "p", ratio, level]]
    pvalues = two_sided(shown.statistics, df[shown.columns])
    for j, statistic, p, limits in zip(shown.columns, shown.statistics, pvalues, shown.limits):
        coef = "aliased" if estimates.aliased[j] else number(params[j], 4) or "separated"
        with np.errstate(over="ignore"):
            value, low, high = (number(x, 3) for x in np.exp([params[j], *limits]))
        test = [
            _fixed(statistic),
            *[_degrees(df[j]) * (not math.isnan(p))] * int(is_t),
            format_p(p),
        ]
        interval = f"{low} to {high}" if low and high else ""
        rows.append([str(estimates.names[j]), coef, number(bse[j], 4), *test, value, interval])
    return rows


def _smooths(estimates: Estimates) -> Rows:
    rows = [["Smooth", "edf", "statistic", "p"]]
    for name, columns in estimates.coding.smooths.items():
        statistic, _, p = wald.term_test(estimates, columns)
        rows.append([name, _fixed(estimates.smooths[name].edf), _fixed(statistic), format_p(p)])
    return rows


def format_spreads(names: list[str], table: np.ndarray, alpha: float) -> Rows:
    rows = [["Random slopes", "estimate", "std err", f"{100 * (1 - alpha):g}% interval"]]
    for name, values in zip(names, table):
        value, error, low, high = (number(x, 4) for x in values)
        rows.append([name, value, error, f"{low} to {high}" * bool(value)])
    return rows


def _tests(estimates: Estimates, record: Record, zero: AtZero) -> Rows:
    tests = {}
    if estimates.smooths:
        return []
    if record.converged and (slopes := estimates.slopes):
        counts = len(slopes.pairs[0]), int(slopes.known.sum())
        tests["Spreads, by likelihood ratio"] = wald.on_boundary(slopes.gain, *counts)
    elif record.converged and not estimates.errors.invalid:
        name = "Penalized likelihood ratio" if record.firth else "Likelihood ratio"
        if is_ratio_accurate(estimates, record.llf, zero.ratio):
            tests[name] = ratio_test(estimates, zero.ratio, estimates.rank)
    if record.converged and not record.firth:
        every = wald.dropping(estimates, range(len(estimates.names)))
        tests["Coefficients, by Wald" if estimates.slopes else "Wald"] = wald.wald_test(
            estimates, every
        )
    if not (estimates.errors.invalid or record.firth or estimates.slopes):
        tests["Score"] = ratio_test(estimates, zero.score, estimates.rank)
    tests = {name: test for name, test in tests.items() if not math.isnan(test.pvalue)}
    is_f = {math.isfinite(test.df_denom) for test in tests.values()}
    is_mixed = len(is_f) > 1
    title = "statistic" if is_mixed else "F" if True in is_f else "chi2"
    rows = [["Test that all are zero", title, "df", "p"]]
    for name, test in tests.items():
        distribution = "chi2"
        df = str(test.df)
        if math.isfinite(test.df_denom):
            distribution = "F"
            df += f", {_degrees(test.df_denom)}"
        label = f"{name} ({distribution})" if is_mixed else name
        rows.append([label, _fixed(test.statistic), df, format_p(test.pvalue)])
    return rows


def _degrees(df: float) -> str:
    return f"{df:.1f}".removesuffix(".0") if df < 100 else f"{df:.0f}"


def _notes(estimates: Estimates, record: Record, method: str) -> list[str]:
    notes = [] if record.converged else ["The fit did not converge: these are not the estimates."]
    if method == "profile":
        notes.append(
            f"Tests and intervals are from the {'penalized ' * record.firth}profile likelihood."
        )
    if record.tally.rows_missing:
        notes.append(describe_missing(record.tally))
    return notes + list(collect_warnings(estimates).values())


def number(x: float, decimals: int) -> str:
    """Fixed decimals where they show the size, else scientific notation; nothing for NaN."""
    if math.isnan(x):
        return ""
    return f"{x:.{decimals}f}" if x == 0 or 10.0 ** (1 - decimals) <= abs(x) < 1e5 else f"{x:.2e}"


def _fixed(x: float) -> str:
    return "" if math.isnan(x) else f"{x:.2f}"


def format_p(p: float) -> str:
    if math.isnan(p):
        return ""
    return f"{p:.4f}" if p >= 1e-4 else f"{p:.1e}" if p > 1e-300 else "<1e-300"


def _text_table(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [
        "   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    ]
    return "\n".join([lines[0], "-" * len(lines[0]), *lines[1:]])


def _html_table(header: list[str], rows: Rows, align: str) -> str:
    def line(cells: list[str], tag: str) -> str:
        first = f'<th style="text-align: left">{escape(cells[0])}</th>'
        rest = (f'<{tag} style="text-align: {align}">{escape(cell)}</{tag}>' for cell in cells[1:])
        return f"<tr>{first}{''.join(rest)}</tr>"

    head = f"<thead>{line(header, 'th')}</thead>" if header else ""
    return f"<table>{head}<tbody>{''.join(line(row, 'td') for row in rows)}</tbody></table>"
