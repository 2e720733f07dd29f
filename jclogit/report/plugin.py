"""The attributes by which the maketables package reads a model, for Word and LaTeX."""

from types import SimpleNamespace

from jclogit.aliases import DataFrame
from jclogit.data.coding import Coding
from jclogit.report.estimated import Estimated

_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


class Plugin(Estimated):
    def for_maketables(self, *, latex: bool = False) -> SimpleNamespace:
        """Return the plug-in attributes alone, as maketables takes a result for statsmodels'.

        Args:
            latex: Whether to escape the labels for LaTeX. maketables escapes its other formats.

        Returns:
            An object for `maketables.ETable`.
        """
        names = (name for name in dir(self) if name.startswith("__maketables_"))
        attributes = {name: getattr(self, name) for name in names}
        if latex:
            table = self.__maketables_coef_table__
            attributes["__maketables_coef_table__"] = table.rename(index=_escape_latex)
            attributes["__maketables_depvar__"] = _escape_latex(self.__maketables_depvar__)
        return SimpleNamespace(**attributes)

    @property
    def __maketables_coef_table__(self) -> DataFrame:
        names = {
            "estimate": "b",
            "std_error": "se",
            "z": "t",
            "pvalue": "p",
            "lower": "ci95l",
            "upper": "ci95u",
        }
        table = self.tidy(terms=self._shown()).rename(columns=names, index=str)
        table = table.rename(index=_build_labels(self._estimates.coding))
        return table.rename(columns=lambda x: x.removeprefix("odds_").removeprefix("rate_"))

    @property
    def __maketables_depvar__(self) -> str:
        return self._estimates.coding.text.partition("~")[0].strip() or "y"

    @property
    def __maketables_default_stat_keys__(self) -> list[str]:
        return ["N", "cases", "strata"]

    @property
    def __maketables_stat_labels__(self) -> dict[str, str]:
        return {"cases": "Events" if self._estimates.coding.counts else "Cases", "strata": "Strata"}

    @property
    def __maketables_vcov_info__(self) -> dict[str, str]:
        return {"vcov_type": self._estimates.errors.description}

    def __maketables_stat__(self, key: str) -> float | None:
        return dict(zip(("N", "cases", "strata"), self.tally)).get(key)


def _build_labels(coding: Coding) -> dict[str, str]:
    """Return each formula coefficient's name in a form that maketables splits correctly."""
    return {
        name: ":".join(_format_variable(v.expression.text) + suffix for v, suffix in parts)
        for term in getattr(coding, "terms", ())
        for name, parts in zip(term.names, term.suffixes)
    }


def _format_variable(text: str) -> str:
    """maketables starts the level at the first `[`, and ends `C(`'s argument at the first comma."""
    text = text.replace("[", "(").replace("]", ")")
    first_argument = text.partition(",")[0]
    is_cut_short = text.startswith("C(") and "," in text and first_argument.count("(") > 1
    return text.removeprefix("C") if is_cut_short else text


def _escape_latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX_ESCAPES))
