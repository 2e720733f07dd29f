"""A training loop for any predictor under the conditional likelihood."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from narwhals.dependencies import is_into_dataframe

from jclogit import checks
from jclogit.aliases import Column, Context, Data, Devices, GradientTransformation, Labels, PyTree
from jclogit.data import columns
from jclogit.data.matrix import Matrix
from jclogit.data.rows import PerRow
from jclogit.data.strata import Strata
from jclogit.data.study import Study
from jclogit.errors import ConvergenceWarning, warn
from jclogit.fitting import read_study
from jclogit.functional.sets import MatchedSets
from jclogit.research.predictor import PredictorFit, as_rows, split
from jclogit.research.state import refuse_mutation, refuse_own_randomness, refuse_statistics
from jclogit.research.steps import (
    TrainingLoss,
    default_optimizer,
    evaluate_loss,
    first_state,
    searches,
    sensitivities,
    step,
)
from jclogit.settings import refuse_forked
from jclogit.streams import counting
from jclogit.tiles.hardware import one_device

_MOST_RESCALED = 100  # parameters; finding each one's scale costs a pass


@checks.suggesting
def fit_predictor(
    X: PyTree,
    y: Column | Data,
    strata: Labels | None = None,
    *,
    predictor: Callable[..., Array],
    start: PyTree,
    optimizer: GradientTransformation | None = None,
    epochs: int = 200,
    batch_size: int | None = None,
    validation: float | Column | None = None,
    patience: int | None = None,
    sampling_weights: Column | str | None = None,
    penalty: Callable[[PyTree], Array] | None = None,
    key: Array | None = None,
    seed: int = 0,
    context: Context | None = None,
    devices: Devices | None = None,
    progress: bool | None = None,
) -> PredictorFit:
    """Minimize the mean negative log-likelihood per stratum of `predictor(params, X)`.

    Args:
        X: Any pytree of arrays with one entry per row, which is neither centred nor pruned. Or a
            formula, with its data as `y`.
        y: 1 or True for a case.
        strata: Each row's matched set.
        predictor: Gives one log odds per row. With `key`, it is called as `predictor(params, X,
            key)`, with a fresh key for each step and None when evaluating.
        start: The initial parameters: any pytree, such as Flax parameters or an Equinox module.
            Floating arrays are trained, as are Python floats in dicts, lists and tuples. State,
            such as batch statistics, is refused.
        optimizer: An optax transformation. By default L-BFGS, or Adam at 0.01 with `batch_size` or
            `key`, whose noise a line search cannot take.
        epochs: The most passes over the data. L-BFGS stops sooner, when its loss stands still.
        batch_size: Strata per step; by default all.
        validation: A share of the strata to hold out, or a boolean per row that marks them. The
            parameters of the epoch with the least held-out loss are returned.
        patience: With `validation`, stop after this many epochs with no improvement; 20 by default.
        sampling_weights: One per row, the same throughout each stratum.
        penalty: A function of the parameters, added to the mean loss.
        key: A JAX random key for the predictor, as for dropout.
        seed: For the shuffling and the choice of held-out strata.
        context: As for `clogit`.
        devices: One device to train on. By default the arrays stay where they are.
        progress: Whether to show a progress bar. By default long fits at a terminal do.
    """
    refuse_forked()
    epochs = checks.whole_number("epochs", epochs, 1)
    if patience is not None and validation is None:
        raise ValueError("patience needs validation, the strata on which to watch the loss.")
    patience = checks.whole_number("patience", 20 if patience is None else patience, 1)
    noisy = batch_size is not None or key is not None
    by_default = optimizer is None and not noisy
    optimizer = default_optimizer(noisy) if optimizer is None else optimizer
    if not hasattr(optimizer, "update"):
        raise ValueError(
            f"optimizer must be from optax, such as optax.adam(0.01), not {optimizer!r}."
        )
    X, study = _read(X, y, strata, context, PerRow(sampling_weights=sampling_weights))
    sets = MatchedSets._of(study.strata)
    generator = np.random.default_rng(seed)
    train, held_out = (
        sets._in_order(w) for w in _split_weights(study.strata, validation, generator)
    )
    refuse_statistics(start)
    static, trained, arrays = split(predictor, start, key is not None)
    if devices is not None:
        (device,) = one_device(devices, "fit_predictor").devices
        X, trained, arrays, key = jax.device_put((X, trained, arrays, key), device)
    refuse_mutation(static, trained, arrays, X, key)
    refuse_own_randomness(static, trained, arrays, X, key)
    scales = None
    if by_default and sum(x.size for x in jax.tree.leaves(trained)) <= _MOST_RESCALED:
        # Without this, parameters in very different units stall L-BFGS, above all in float32.
        scales = sensitivities(static, trained, arrays, X)
        trained = jax.tree.map(jnp.multiply, trained, scales)
    frozen = arrays, scales
    loss = TrainingLoss(static, penalty, sets.max_cases)
    on_device = jax.device_put(sets)

    def batches(weights: np.ndarray) -> list[tuple[PyTree, np.ndarray]]:
        """Scaled so that the mean of their losses is the loss: each gives an unbiased gradient."""
        if batch_size is None:
            return [(on_device, weights / weights.sum())]
        epoch = list(sets._epoch(batch_size, generator, weights > 0))
        return [(batch, weights[members] * len(epoch) / weights.sum()) for batch, members in epoch]

    state = first_state(optimizer, trained)
    history: dict[str, list[float]] = {"loss": []} | (
        {} if validation is None else {"validation_loss": []}
    )
    best, best_epoch, steps = trained, 0, 0
    with counting(progress, "Epochs", epochs) as advance:
        for epoch in range(epochs):
            values = []
            for batch in batches(train):
                trained, state, value = step(
                    loss, optimizer, trained, state, frozen, X, *batch, key, steps
                )
                values.append(value)
                steps += 1
            history["loss"].append(_finite(values, epoch))
            if validation is not None:
                plain = replace(loss, penalty=None)
                values = [
                    evaluate_loss(plain, trained, frozen, X, *batch) for batch in batches(held_out)
                ]
                history["validation_loss"].append(_finite(values, epoch))
            if validation is None or np.argmin(history["validation_loss"]) == epoch:
                best, best_epoch = trained, epoch
            advance()
            settled = not noisy and searches(state) and _still(history["loss"], value.dtype)
            if settled or epoch - best_epoch >= patience:
                break
    _finite([evaluate_loss(loss, best, frozen, X, *batch) for batch in batches(train)], epoch)
    if scales is not None:
        best = jax.tree.map(jnp.divide, best, scales)
        slope = max(float(abs(x).max(initial=0)) for x in jax.tree.leaves(state[-1].grad))
        if validation is None and slope > max(1e-3, 0.1 / np.sqrt(study.tally.strata)):
            warn(
                "fit_predictor stopped before the minimum. Raise epochs, start nearer to it, or "
                "use float64.",
                ConvergenceWarning,
            )
    invalid = penalty is not None or validation is not None or sampling_weights is not None
    losses = {name: np.array(values) for name, values in history.items()}
    return PredictorFit(
        static,
        best,
        arrays,
        losses,
        best_epoch,
        X,
        on_device,
        study.coding,
        study.strata.complete(),
        invalid,
    )


def _read(
    X: PyTree, y: Column | Data, strata: Labels | None, context: Context | None, per_row: PerRow
) -> tuple[PyTree, Study]:
    if isinstance(X, str) or is_into_dataframe(X):
        study = read_study(X, y, strata, context, per_row)
        study.refuse_formula_terms("fit_predictor")
        study.refuse_table("fit_predictor")
        X = as_rows(study.X)[0]
    else:
        columns.shared_index({"X": X, "y": y, "strata": strata})
        X, rows = as_rows(X)
        study = read_study(Matrix.empty(rows), y, strata, context, per_row)
    if study.tally.rows_missing:
        # Rows that are left out still enter the predictor, where NaN would reach the gradient.
        complete = study.strata.complete()
        stand_in = np.where(complete, np.arange(len(complete)), complete.argmax())
        X = jax.tree.map(lambda leaf: leaf[stand_in], X)
    return X, study


def _split_weights(
    strata: Strata, validation: float | Column | None, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    weight = strata.weight()
    held = np.zeros(len(strata), bool)
    if validation is None:
        return weight, 0 * weight
    if isinstance(validation, float | int | np.number):
        if not 0 < validation < 1:
            raise ValueError(f"validation must be a share between 0 and 1, not {validation!r}.")
        used = np.flatnonzero(strata.used)
        held[generator.choice(used, round(validation * len(used)), replace=False)] = True
    else:
        marks = np.asarray(validation)
        if marks.shape != strata.y.shape or marks.dtype != bool:
            raise ValueError("validation must be a share, or one boolean per row.")
        held, divided = strata.constant(marks)
        if divided is not None:
            raise ValueError("validation must mark whole strata, but it splits one.")
    if not (weight[held].any() and weight[~held].any()):
        raise ValueError("validation must leave an informative stratum on each side.")
    return weight * ~held, weight * held


def _finite(values: list[Array], epoch: int) -> float:
    mean = float(np.mean(jax.device_get(values), dtype=float))
    if not np.isfinite(mean):
        raise FloatingPointError(
            f"The loss is {mean} in epoch {epoch + 1}. Check X for NaN, keep the predictor within "
            "its domain (a log needs a positive argument), or lower the learning rate."
        )
    return mean


def _still(losses: list[float], dtype: np.dtype) -> bool:
    """Whether five epochs have changed the loss by no more than rounding."""
    return len(losses) > 5 and np.ptp(losses[-6:]) <= 8 * np.finfo(dtype).eps * abs(losses[-1])
