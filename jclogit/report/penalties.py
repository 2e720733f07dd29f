"""What a fit says of its random slopes and its smooths."""

import numpy as np

from jclogit.aliases import DataFrame, Labelled
from jclogit.estimation.reference import critical_values
from jclogit.estimation.spreads import Slopes
from jclogit.inference import wald
from jclogit.report import tables
from jclogit.report.estimated import Estimated


class WithPenalties(Estimated):
    @property
    def random_sd(self) -> Labelled:
        """The standard deviation of each random slope between groups."""
        return tables.label(self._slopes.sd, self._labelled, self._slopes.layout.names)

    @property
    def random_corr(self) -> Labelled:
        """Their correlations: 0 if they are independent, and NaN beside a spread of zero."""
        names = self._slopes.layout.names
        return tables.label(self._slopes.correlations(), self._labelled, names, names)

    @property
    def random_effects(self) -> Labelled:
        """Each group's likeliest departure from the coefficients, in the sorted order of groups."""
        slopes, (names, _, labels) = self._slopes, self._slopes.layout
        effects = np.where(slopes.known, slopes.get_groups("random_effects").effects, np.nan)
        return tables.label(effects, self._labelled, labels, names)

    @property
    def points(self) -> int | None:
        """Those of the quadrature along each random slope; None if there are none."""
        return self._slopes.integral.points if self._estimates.slopes else None

    def spreads(self, alpha: float = 0.05) -> DataFrame:
        """A data frame of the random slopes' standard deviations and correlations, with limits."""
        names, values = self._slopes.table(alpha)
        table: DataFrame = tables.label(values, True, names, tables.LIMITS)
        return table.rename_axis("parameter")

    def group_slopes(self, alpha: float = 0.05) -> DataFrame:
        """A data frame of each group's own slopes: the coefficient plus its random effect.

        It is indexed by slope and then by group. The errors allow for all that was estimated.
        """
        import pandas as pd

        estimates, slopes, found = self._estimates, self._slopes, {}
        names, _, labels = slopes.layout
        effects = slopes.get_groups("group_slopes()").effects
        groups = np.arange(len(labels))
        for j, name in enumerate(names):
            fixed = 1.0 * np.isin([range(len(estimates.names))], estimates.coding.mean_slope(j))
            mean = estimates.params[fixed[0] > 0].sum() if slopes.known[j] else np.nan
            Z = np.broadcast_to(np.eye(len(names))[j], effects.shape)
            estimate = mean + effects[:, j]
            index = slopes.mark_new(groups)
            error = np.where(np.isfinite(mean), slopes.error(fixed, Z, index), np.nan)
            margin = error * critical_values(slopes.compute_df(fixed, Z, index, error), alpha)
            values = np.column_stack([estimate, error, estimate - margin, estimate + margin])
            found[name] = pd.DataFrame(values, labels, tables.LIMITS)
        return pd.concat(found, names=["slope"])

    @property
    def edf(self) -> Labelled:
        """Each smooth's effective degrees of freedom: 1 for a straight line."""
        smooths = self._estimates.smooths
        values = np.array([smooth.edf for smooth in smooths.values()])
        return tables.label(values, self._labelled, list(smooths))

    def smooth_tests(self) -> DataFrame:
        """A data frame with each smooth's `edf`, and the test that it is flat."""
        estimates = self._estimates
        if not estimates.smooths:
            raise ValueError("The model has no smooth. One is written s(x).")
        tests = {name: wald.term_test(estimates, x) for name, x in estimates.coding.smooths.items()}
        table = tables.tests(dict(tests.items())).assign(edf=self.edf)
        return table[["edf", "statistic", "pvalue"]]

    @property
    def _labelled(self) -> bool:
        return self._estimates.coding.labelled

    @property
    def _slopes(self) -> Slopes:
        if self._estimates.slopes is None:
            raise AttributeError(
                "The model has no random slopes. They are written (0 + x | group)."
            )
        return self._estimates.slopes
