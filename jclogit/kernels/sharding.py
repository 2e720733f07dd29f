"""Strata are independent, so each device can work on its own with no communication.

Left to itself XLA cannot know that: it would make all devices agree on whether a loop goes on. So
sharded strata go through `shard_map`, and the kernels only ever see one device's plain arrays.
"""

import math
from collections.abc import Callable, Hashable

import jax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jclogit.aliases import PyTree


def by_shard(
    function: Callable[..., PyTree], rank: int, *batched: PyTree, shared: tuple[PyTree, ...] = ()
) -> PyTree:
    """`function(*batched, *shared)`, which treats each place on `rank` leading axes apart.

    The results have those axes, as do the arrays in `batched`, where one may have length 1.
    Explicit sharding along them is kept, and any other is undone.
    """

    def local(*arguments: PyTree) -> PyTree:
        # A loop's state and a derivative must vary over the same axes of the mesh as their inputs.
        every = varying(arguments)
        return function(*jax.tree.map(lambda x: _vary(x, every), arguments))

    leaves = jax.tree.leaves((batched, shared))
    meshes = (jax.typeof(x).sharding.mesh for x in leaves)
    mesh = next((own for own in meshes if own.explicit_axes), None)
    if mesh is None:
        return local(*batched, *shared)
    layout = _layout(jax.tree.leaves(batched), rank)

    def spec(x: Array) -> PartitionSpec:
        return PartitionSpec(*(None if n == 1 else own or None for n, own in zip(x.shape, layout)))

    def place(x: Array, own: PartitionSpec) -> Array:
        return jax.sharding.reshard(x, NamedSharding(mesh, own))

    specs = (*jax.tree.map(spec, batched), *jax.tree.map(lambda _: PartitionSpec(), shared))
    arguments = jax.tree.map(place, (*batched, *shared), specs)
    if not any(layout):
        # Sharding that `vmap` hides is still there, so every array made inside needs the mesh.
        with jax.sharding.use_abstract_mesh(mesh):
            return local(*arguments)
    return jax.shard_map(
        # JAX cannot save intermediate values in one `shard_map` within another.
        jax.checkpoint(local) if mesh.manual_axes else local,
        mesh=mesh,
        in_specs=specs,
        out_specs=PartitionSpec(*(own or None for own in layout)),
        axis_names={name for own in layout for name in own},
    )(*arguments)


def looping_by_shard(loop: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Keep the devices' loops apart under `vmap` too, which hides a sharded axis from `by_shard`.

    `loop` takes pytrees of arrays, and must not be differentiated.
    """
    apart = jax.custom_batching.custom_vmap(loop)

    @apart.def_vmap
    def batched(_: int, mapped: list[PyTree], *arguments: PyTree) -> tuple[PyTree, PyTree]:
        def only(wanted: bool) -> PyTree:
            return jax.tree.map(
                lambda x, own: x if own == wanted else None, arguments, tuple(mapped)
            )

        def joined(each: PyTree, shared: PyTree) -> PyTree:
            def either(a: Array | None, b: Array | None) -> Array | None:
                return b if a is None else a

            return loop(*jax.tree.map(either, each, shared, is_leaf=lambda x: x is None))

        over_axis = looping_by_shard(jax.vmap(joined, (0, None)))
        result = by_shard(over_axis, 1, only(True), shared=(only(False),))
        return result, jax.tree.map(lambda _: True, result)

    return apart


def _axes_of(x: Array) -> list[tuple[Hashable, ...]]:
    """For each axis of `x`, those of the mesh over which it is explicitly sharded."""
    spec = jax.typeof(x).sharding.spec
    return [own if isinstance(own, tuple) else () if own is None else (own,) for own in spec]


def shards_along(x: Array, axis: int) -> int:
    return math.prod(jax.typeof(x).sharding.mesh.shape[name] for name in _axes_of(x)[axis])


def varying(tree: PyTree) -> tuple[Hashable, ...]:
    """Under `shard_map`, the axes of the mesh along which any of these arrays differs."""
    each = [jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(tree)]
    names = jax.sharding.get_abstract_mesh().axis_names
    return tuple(name for name in names if any(name in own for own in each))


def _vary(x: Array, names: tuple[Hashable, ...]) -> Array:
    missing = tuple(name for name in names if name not in varying(x))
    return lax.pcast(x, missing, to="varying") if missing else x


def _layout(arrays: list[Array], rank: int) -> list[tuple[Hashable, ...]]:
    """The mesh's axes for each leading axis. Where the arrays disagree, the first one decides."""
    layout: list[tuple[Hashable, ...]] = [()] * rank
    for x in arrays:
        for axis, own in enumerate(_axes_of(x)[:rank]):
            if not layout[axis] and not any(name in taken for taken in layout for name in own):
                layout[axis] = own
    return layout
