"""Every compiled function of a tile, with the shapes of its arguments."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jclogit.estimation import aliasing, leverage, sides
from jclogit.inference import bootstrap, calibration, diagnostics, tracing
from jclogit.likelihood import firth, tile_functions
from jclogit.penalized import loss
from jclogit.screening import models, scores
from jclogit.tiles import gathering
from jclogit.tiles.entries import Entries
from jclogit.tiles.layout import Shape
from jclogit.tiles.tile import Tile

Call = tuple[str, Callable[..., Any], tuple[Any, ...]]
Array = jax.ShapeDtypeStruct


def tile_of(shape: Shape, dtype: Any) -> Tile:
    rows, dense = (shape.width, shape.strata), shape.columns - shape.sparse
    people = Array(rows, np.int64) if shape.table else None
    y = None if shape.kernel == "one_case" else people or Array(rows, bool)
    entries = None
    if shape.sparse:
        numbers = [Array((shape.entries,), np.int32)] * 4 + [Array((dense,), np.int32)]
        entries = Entries(Array((shape.entries,), dtype), *numbers, shape.columns, shape.order)
    X, weight = Array((dense, *rows), dtype), Array(rows[1:], dtype)
    mask, bound = Array(rows, bool), shape.max_cases
    return Tile(
        X, y, mask, None, weight, shape.kernel, bound, None, entries, people, shape.accelerated
    )


def calls(shape: Shape, dtype: Any, replicates: int = 2, only: str = "") -> Iterator[Call]:
    """Those that can meet such a tile. A feature that sizes its own tiles is named in `only`."""

    def real(*size: int) -> Array:
        return Array(size, dtype)

    def call(function: Callable[..., Any], *args: Any) -> Call:
        return function.__name__, function, (tile, *args)

    tile, (_, n, S, p) = tile_of(shape, dtype), shape[:4]
    beta, unpaired = real(p), shape.sparse and shape.order == "column"
    if only == "path":
        yield call(loss.squared_deviations)
        yield call(loss.batch_sums, real(loss.BATCH, p), real(2, S))
    elif only == "screen" and unpaired:
        dense = replace(tile, entries=None)
        yield (
            "score_sums",
            scores.score_sums,
            (dense, real(tile.X.shape[0]), (tile.X, tile.entries)),
        )
    elif only == "screen":
        few, held = scores.FEW, (real(scores.FEW, n, S), None)
        yield call(scores.score_sums, beta, held)
        yield call(models.joint_derivatives, real(p + few), held)
        yield call(models.each_derivatives, real(few, p + 1), held)
        yield call(models.line_derivatives, real(few, p + 1), real(few, p), real(few, 1), held)
    else:
        yield call(tile_functions.derivatives, beta, Array((), bool))
        yield call(tile_functions.value_and_gradient, beta)
    if only or shape.max_cases is not None:
        return
    yield call(tile_functions.expected, beta)
    yield call(tile_functions.residuals if shape.sparse else tile_functions.scores, beta)
    yield call(firth.trace_gradient, beta, real(p, p))
    yield call(leverage.weighted_information, beta, real(S))
    yield call(tracing.batch_gradients, real(tracing.BATCH, p), real(S))
    yield call(diagnostics.stratum_influence, beta, real(p, p), real(p, S))
    yield call(diagnostics.predictor_and_outcome, beta)
    yield call(bootstrap.replicate_derivatives, real(replicates, p), real(replicates, S))
    if not shape.table:
        yield call(calibration.simulated_scores, beta, Array((), np.uint32), Array((S,), np.uint32))
    if not shape.sparse:
        yield call(leverage.leverages_and_scores, beta, real(p, p), real(S))
        yield call(leverage.information_factors, beta, real(p, p))


def preparing(shape: Shape) -> Iterator[Call]:
    """What makes and examines a float64 tile on a device."""
    (_, _, S, p), rows = shape[:4], shape.rows * shape.strata
    each, led = Array((S,), np.int32), shape.kernel == "one_case"
    outcomes = gathering.Outcomes(Array((rows,), bool), None, None)
    spans = gathering.Spans(each, each, each if led else None)

    def pack(*args: Any) -> Any:
        return gathering.on_device(*args, None, shape=shape, dtype=np.dtype(float))

    columns = gathering.Sent((Array((rows, p - shape.sparse), float),))
    if shape.sparse:
        lists = Array((shape.entries,), float), Array((shape.entries,), np.int32)
        numbers = Array((p - shape.sparse,), int), Array((shape.sparse,), int)
        columns = columns._replace(sparse=(*lists, Array((rows + 1,), np.int32)), numbers=numbers)
    yield "packing", pack, (columns, None, outcomes, spans, Array((S,), float))
    if shape.sparse:
        return
    tile, column = replace(tile_of(shape, float), centre=Array((p, S), float)), Array((p,), float)
    direction = sides.Direction(column, column, column)
    for function, args in (
        (aliasing.differences, (column,)),
        (sides.survey, (direction, None)),
        (sides.worst_pairs, (direction,)),
        (sides.decided, (direction,)),
    ):
        yield function.__name__, lambda t, *x, f=function: f(t.sheet(p, S), *x), (tile, *args)
