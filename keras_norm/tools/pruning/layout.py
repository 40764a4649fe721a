"""Rules for the operations that move values, or combine those within a channel."""

import math
from collections.abc import Sequence

import keras
import numpy as np

from keras_norm.tools.pruning import values
from keras_norm.tools.pruning.channels import Flow, NotFollowed, Registry, Visit
from keras_norm.tools.pruning.kinds import kind_of

Shape = Sequence[int | None]


def channel_axis(operation: keras.Operation, rank: int) -> int:
    """Where an operation on images expects channels, counted from the end."""
    default = keras.config.image_data_format() if kind_of(operation).startswith("ops.") else None
    data_format = getattr(operation, "data_format", None) or default
    return 1 - rank if data_format == "channels_first" else -1


def _from_end(axes: int | Sequence[int], rank: int) -> list[int]:
    return [axis % rank - rank for axis in np.ravel(axes).tolist()]


def _resize_setting(registry: Registry, visit: Visit, flow: Flow, setting: str) -> None:
    """Let a shape in the operation's configuration follow the width of `flow`."""
    operation, axis = visit.call.operation, flow.axis
    registry.share(operation, flow, visit.name)
    shape = np.ravel(getattr(operation, setting)).tolist()
    if axis is not None and len(shape) >= -axis and shape[axis] == len(flow.ids):

        def config(kept: np.ndarray) -> dict[str, tuple[int, ...]]:
            return {setting: (*shape[:axis], int(kept[flow.ids].sum()), *shape[axis:][1:])}

        registry.changes[operation].config = config


def identity(registry: Registry, visit: Visit) -> Flow:
    if not isinstance(visit.call.input, keras.KerasTensor):
        raise NotFollowed("is given several tensors")
    return visit.flow()


def dropout(registry: Registry, visit: Visit) -> Flow:
    layer, flow = visit.call.operation, visit.flow()
    if any(size not in (None, 1) for size in getattr(layer, "noise_shape", None) or ()):
        _resize_setting(registry, visit, flow, "noise_shape")
    return flow


def spatial(registry: Registry, visit: Visit) -> Flow:
    """Pooling, padding, cropping and resizing."""
    call, flow = visit.call, visit.flow()
    operation, rank = call.operation, len(call.input.shape)
    if flow.axis is None:
        return flow
    if flow.axis != channel_axis(operation, rank):
        raise NotFollowed("takes them for positions")
    if getattr(operation, "pad_to_aspect_ratio", False):
        uneven = flow.values[values.CONSTANT] != operation.fill_value
        flow = flow._replace(values=values.unless(flow.values, uneven))
    if kind_of(operation).startswith("ZeroPadding"):
        flow = flow._replace(values=values.zero_padded(flow.values))
    return flow._replace(axis=channel_axis(operation, len(call.outputs[0].shape)))


def pad(registry: Registry, visit: Visit) -> Flow:
    call, flow = visit.call, visit.flow()
    if flow.axis is None:
        return flow
    if np.broadcast_to(call.operation.pad_width, (len(call.input.shape), 2))[flow.axis].any():
        raise NotFollowed("adds channels")
    fill = call.arguments.get("constant_values")
    if call.operation.mode != "constant":
        return flow
    fill = 0 if fill is None else fill if isinstance(fill, (int, float)) else np.nan
    return flow._replace(values=values.unless(flow.values, flow.values[values.CONSTANT] != fill))


def reduction(registry: Registry, visit: Visit) -> Flow:
    """`ops.mean`, `max`, `min` and `sum`."""
    operation, flow, rank = visit.call.operation, visit.flow(), len(visit.call.input.shape)
    if (axis := flow.axis) is None:
        return flow
    reduced = _from_end(range(rank) if operation.axis is None else operation.axis, rank)
    if axis in reduced:
        raise NotFollowed("mixes channels")
    if getattr(operation, "initial", None) is not None:
        raise NotFollowed("has an initial value")
    if kind_of(operation) == "ops.Sum":
        sizes = [visit.call.input.shape[a] for a in reduced]
        if None in sizes:
            flow = flow._replace(values=values.zero_padded(flow.values))
        flow = flow._replace(values=flow.values * math.prod(size or 1 for size in sizes))
    return flow._replace(axis=axis if operation.keepdims else axis + sum(a > axis for a in reduced))


def transpose(registry: Registry, visit: Visit) -> Flow:
    operation, flow, rank = visit.call.operation, visit.flow(), len(visit.call.input.shape)
    if flow.axis is None:
        return flow
    order = (0, *operation.dims) if kind_of(operation) == "Permute" else operation.axes
    position = _from_end(order or range(rank)[::-1], rank).index(flow.axis)
    if position == 0:
        raise NotFollowed("moves them to the batch axis")
    return flow._replace(axis=position - rank)


def item(registry: Registry, visit: Visit) -> Flow:
    """`x[key]`, where the key takes all channels."""
    flow, key, rank = visit.flow(), visit.call.arguments["key"], len(visit.call.input.shape)
    keys = list(key) if isinstance(key, tuple) else [key]
    if not all(k is None or k is ... or type(k) in (int, slice) for k in keys):
        raise NotFollowed("has an index that is not a number or a slice")
    if flow.axis is None:
        return flow
    start = keys.index(...) if ... in keys else len(keys)
    keys[start : start + 1] = [slice(None)] * (rank - sum(k not in (None, ...) for k in keys))
    position = [i for i, k in enumerate(keys) if k is not None][flow.axis]
    if keys[position] != slice(None):
        raise NotFollowed("picks channels by index")
    return flow._replace(axis=-sum(type(k) is not int for k in keys[position:]))


def _tied_runs(registry: Registry, flow: Flow, width: int) -> Flow:
    """Each run of `width` channels lies at other positions of the same `width` channels."""
    first, *others = flow.ids.reshape(-1, width)
    registry.ties += [(first, run) for run in others]
    known = flow.values.reshape(len(flow.values), -1, width)
    uneven = np.ptp(known[values.CONSTANT], axis=0) != 0
    return Flow(flow.axis, first, values.unless(known.mean(1), uneven))


def _reshaped(registry: Registry, flow: Flow, before: Shape, after: Shape) -> Flow:
    """The flow along the axis of `after` that holds all channels, or else along its last."""
    assert flow.axis is not None
    inner = math.prod(size or 0 for size in before[flow.axis :][1:])
    stride = 1
    for axis in range(-1, -len(after), -1):
        size = after[axis]
        if not (inner and size) or inner % stride:
            break
        if size * stride % (len(flow.ids) * inner) == 0:
            source = np.arange(size) * stride // inner % len(flow.ids)
            return Flow(axis, flow.ids[source], flow.values[:, source])
        stride *= size
    width = after[-1]
    if inner == 1 and len(after) > 1 and width and len(flow.ids) % width == 0:
        return _tied_runs(registry, flow._replace(axis=-1), width)
    raise NotFollowed("spreads them over several axes, or over one of unknown size")


def reshape(registry: Registry, visit: Visit) -> Flow:
    """`Reshape` and `Flatten`, and `ops.reshape`, `squeeze` and `expand_dims`."""
    call, flow = visit.call, visit.flow()
    operation, before, kind = call.operation, call.input.shape, kind_of(call.operation)
    if kind == "ops.Squeeze" and operation.axis is None:
        raise NotFollowed("would also squeeze a last remaining channel")
    if flow.axis is not None:
        if kind == "Flatten" and operation.data_format == "channels_first":
            # It moves the channels last before it flattens.
            order = _from_end([0, *range(2, len(before)), 1], len(before))
            flow = flow._replace(axis=order.index(flow.axis) - len(before))
            before = [before[axis] for axis in order]
        flow = _reshaped(registry, flow, before, call.outputs[0].shape)
    if setting := {"Reshape": "target_shape", "ops.Reshape": "newshape"}.get(kind):
        _resize_setting(registry, visit, flow, setting)
    return flow


def concatenate(registry: Registry, visit: Visit) -> Flow:
    parts = list(visit.call.input)
    flows = [visit.flows.get(id(part), Flow(why="they are constants")) for part in parts]
    (joined,) = _from_end(visit.call.operation.axis, len(parts[0].shape))
    axis = next((flow.axis for flow in flows if flow.axis is not None), None)
    if axis is None:
        return flows[0]
    widths = [
        len(flow.ids) if flow.axis == axis else part.shape[axis]
        for flow, part in zip(flows, parts, strict=True)
    ]
    if None in widths:
        raise NotFollowed("joins them to an unknown number of others")
    flows = [registry.along(f, axis, n, visit.name) for f, n in zip(flows, widths, strict=True)]
    ids, known = np.concatenate([f.ids for f in flows]), np.hstack([f.values for f in flows])
    flow = Flow(axis, ids, known)
    return flow if axis == joined else _tied_runs(registry, flow, widths[0])
