"""Gather a tile's rows, and centre them within strata.

NumPy runs this on the host, writing into arrays that were set aside. On an accelerator it is
compiled, and those are only shapes.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jclogit.aliases import AnyArray
from jclogit.data.arrays import namespace
from jclogit.data.matrix import rows_on_device
from jclogit.data.strata import Strata
from jclogit.tiles import nonzeros
from jclogit.tiles.entries import Centres, Entries
from jclogit.tiles.layout import Shape, Slot
from jclogit.tiles.nonzeros import Nonzeros
from jclogit.tiles.tile import Tile


class Spans(NamedTuple):
    """Where some strata lie, as in `Strata`."""

    start: AnyArray
    size: AnyArray
    leader: AnyArray  # None unless that row is to come first

    @classmethod
    def of(cls, strata: Strata, members: np.ndarray, led: bool) -> "Spans":
        return cls(
            strata.start[members], strata.size[members], strata.leader[members] if led else None
        )


class Outcomes(NamedTuple):
    """What a tile takes from each row, besides its covariates."""

    y: AnyArray
    trials: AnyArray
    offset: AnyArray


class Sides(NamedTuple):
    """Which places `[n, S]` hold a case, and which a control."""

    case: AnyArray
    control: AnyArray
    leading: bool = False  # whether the first row is the best centre, unless it is an outlier

    @classmethod
    def of(cls, outcomes: Outcomes, rows: AnyArray, shape: Shape) -> "Sides | None":
        if shape.kernel == "one_case":
            return None
        y, trials = outcomes.y[rows], outcomes.trials
        if trials is not None:
            return cls(y > 0, trials[rows] > y, True)
        return cls(y, ~y) if y.dtype == bool else cls(y > 0, y >= 0)


class Sent(NamedTuple):
    """Covariates on a device."""

    dense: tuple[AnyArray, ...]
    sparse: tuple[AnyArray, ...] | None = None  # the arrays of a CSR matrix
    numbers: tuple[AnyArray, ...] | None = None  # those of the columns of each kind


def is_led(strata: Strata, shape: Shape) -> bool:
    """Whether each stratum's leader comes first."""
    return shape.kernel == "one_case" or strata.trials is not None


def locate(spans: Spans, order: AnyArray, width: int) -> tuple[AnyArray, AnyArray]:
    """The caller's row for each place `[width, strata]`, and the mask.

    Padding repeats the row that comes first.
    """
    xp, (start, size, leader) = namespace(spans.start), spans
    place = xp.arange(width)[:, None]
    mask = place < size
    if leader is None:
        position = start + place * mask
    else:  # the rows before the leader move down one
        position = start + place
        position -= position <= leader
        if xp is np and mask[-1].all():
            position[0] = leader
        else:
            position = xp.where(mask & (place > 0), position, leader)
    return position if order is None else order.take(position, mode="clip"), mask


def places(strata: Strata, slot: Slot) -> tuple[np.ndarray, np.ndarray]:
    """`locate`, for the rows of an unfolded tile."""
    spans = Spans.of(strata, slot.members, is_led(strata, slot.shape))
    return locate(spans, strata.order, slot.shape.rows)


def centres(values: AnyArray, sides: Sides | None) -> AnyArray:
    """One of each stratum's own values, `[p, n, S] -> [p, S]`.

    Unlike a mean, that is exact for a timestamp and leaves exact zeros in a constant column. It
    must not be an outlier whose outcome is certain, or the other rows would lose their digits. Such
    values lie beyond all the cases' or all the controls', so the centre is where those two meet.
    """
    if sides is None:  # the lone case
        return values[:, 0]
    xp, (*both, leading) = namespace(values), sides
    limits = (np.iinfo if values.dtype.kind == "i" else np.finfo)(values.dtype)
    top, bottom = (values.dtype.type(x) for x in (limits.max, limits.min))
    both = [side | ~side.any(-2, keepdims=True) for side in both]
    # Pushing the other side's values out of the way is faster than selecting this side's.
    low = xp.maximum(*(xp.maximum(values, xp.where(x, bottom, top)).min(1) for x in both))
    if not leading:
        return low
    high = xp.minimum(*(xp.minimum(values, xp.where(x, top, bottom)).max(1) for x in both))
    return xp.clip(values[:, 0], xp.minimum(low, high), xp.maximum(low, high))


def centred(
    values: AnyArray,
    mask: AnyArray,
    sides: Sides | None,
    out: AnyArray,
    transform: AnyArray = None,
    more: np.ndarray | None = None,
    centre: AnyArray = None,
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """`(values - centre) @ transform + more`, as `out`; the centres; and the extents `[2, p]`.

    If `out` is a row short, the first is left out. `centre` is room for the centres.
    """
    xp, (p, n, _) = namespace(values), values.shape
    if transform is not None:
        # A whole row comes off first: medians of single columns would break near-collinearity.
        first = values[:, 0].astype(np.float64)
        values = xp.tensordot(transform.T, values - first[:, None], axes=1)
        values = values if more is None else values + more
    exact = out.dtype.kind == "i" or out.dtype == np.float64
    rest = _into(out if exact else xp.empty(out.shape), values[:, n - out.shape[1] :])
    centre = xp.empty((p, out.shape[2]), rest.dtype) if centre is None else centre
    centre = _into(centre, centres(values if sides is None else rest, sides))  # contiguous
    rest -= centre[:, None]
    if not (sides is None or (xp is np and mask.all())):
        rest *= mask
    reach = xp.maximum(rest.max((1, 2)), -rest.min((1, 2)))
    if transform is not None:
        centre = _into(centre, first + xp.linalg.solve(transform.T, centre))
    with np.errstate(over="ignore"):  # the reach shows it, and the columns are then rescaled
        rest = rest if exact else _into(out, rest)
    return rest, centre, xp.stack([reach, abs(centre[:, :256]).max(1)])


def assembled(
    X: AnyArray,
    centre: AnyArray,
    outcomes: Outcomes,
    where: tuple[AnyArray, AnyArray],
    weight: AnyArray,
    shape: Shape,
    pad: Callable[[AnyArray], AnyArray] = lambda x: x,
) -> Tile:
    """The tile with these covariates. `pad` fills the rest up to its number of strata."""
    (rows, mask), (y, people, offset), lone = where, outcomes, shape.kernel == "one_case"
    if offset is not None:
        out = namespace(X).empty((1, shape.width, rows.shape[1]), X.dtype)
        offset = pad(centred(offset[rows][None], mask, Sides.of(outcomes, rows, shape), out)[0][0])
    if people is not None:
        y, people = (pad(x[rows] * mask) for x in (y, people))
    else:
        y = None if lone else pad((y[rows] * mask).astype(bool if y.dtype == bool else X.dtype))
    own = pad(mask[int(lone) :]), offset, pad(weight.astype(X.dtype))
    return Tile(X, y, *own, shape.kernel, shape.max_cases, centre, None, people, shape.accelerated)


def with_entries(
    found: Nonzeros,
    own: Nonzeros,
    centre: AnyArray,
    extent: AnyArray,
    numbers: tuple[AnyArray, ...],
    shape: Shape,
    dtype: np.dtype,
) -> tuple[Entries, Centres, AnyArray]:
    """The entries, every centre and every extent, given those of the dense columns."""
    xp, (dense, sparse) = namespace(found.value), (x.astype(np.int32) for x in numbers)
    more = xp.stack([x.largest(len(sparse)) for x in (found, own)])
    extent = xp.concat([extent, more], axis=1)[:, xp.argsort(xp.concat([dense, sparse]))]
    entries = nonzeros.listed(found._replace(column=sparse[found.column]), dense, shape, dtype)
    return entries, Centres(centre, own.value, sparse[own.column], own.row // shape.width), extent


@partial(jax.jit, static_argnames=("shape", "dtype"))
def on_device(
    columns: Sent,
    order: Array | None,
    outcomes: Outcomes,
    spans: Spans,
    weight: Array,
    transform: Array | None,
    *,
    shape: Shape,
    dtype: np.dtype,
) -> tuple[Tile, Array]:
    """A whole tile, and its extents."""
    rows, mask = where = locate(spans, order, shape.rows)
    values = rows_on_device(columns.dense, rows)
    out = jax.ShapeDtypeStruct((len(values), shape.width, shape.strata), dtype)
    X, centre, extent = centred(values, mask, Sides.of(outcomes, rows, shape), out, transform)
    X, entries = jnp.pad(X, [(0, shape.columns - shape.sparse - len(X)), (0, 0), (0, 0)]), None
    if columns.sparse and columns.numbers:
        found = Nonzeros.on_device(columns.sparse, rows, mask, shape.entries)
        both = nonzeros.centred(found, mask, shape.sparse)
        entries, centre, extent = with_entries(*both, centre, extent, columns.numbers, shape, dtype)
    return replace(assembled(X, centre, outcomes, where, weight, shape), entries=entries), extent


def _into(out: AnyArray, values: AnyArray) -> AnyArray:
    if not isinstance(out, np.ndarray):
        return values.astype(out.dtype)
    out[...] = values
    return out
