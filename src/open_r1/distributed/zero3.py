"""Sampling and scoring under ZeRO-3 without losing its prefetch trace.

DeepSpeed records the order of the modules in one call of the model, backward pass included, and from then on gathers
weights ahead of their use. A call in any other order discards that trace, and it takes a whole call to record anew.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle


@contextmanager
def gathered(wrapped: nn.Module) -> Iterator[None]:
    """Hold the whole model, so that decoding gathers it once. DeepSpeed sees none of the calls made inside."""
    import deepspeed

    hooks = []
    if (partitioner := _partitioner(wrapped)) is not None:
        partitioner.partition_all_parameters()  # waits for what a call without a backward pass left in flight
        hooks = [partitioner.fwd_pre_hook, *partitioner.forward_hooks, *partitioner.backward_hooks]
    with deepspeed.zero.GatheredParameters(wrapped.parameters()), _lifted(hooks):
        yield


@contextmanager
def trace_set_aside(wrapped: nn.Module) -> Iterator[None]:
    """Set training's trace aside, for calls on sharded weights in another order. They record one of their own."""
    if (partitioner := _partitioner(wrapped)) is None:
        yield
        return
    coordinator = partitioner.get_param_coordinator()
    of_training = dict(vars(coordinator))
    _start_afresh(partitioner)
    yield
    _start_afresh(partitioner)
    vars(coordinator).update(of_training)


def _partitioner(wrapped: nn.Module) -> Any:
    """What owns ZeRO-3's hooks and trace. None under any other backend, and before the model has one."""
    optimizer = getattr(wrapped, "optimizer", None)
    partitioner = getattr(optimizer, "parameter_offload", optimizer)  # a model that never trains has it directly
    return partitioner if hasattr(partitioner, "param_coordinator") else None


def _start_afresh(partitioner: Any) -> None:
    """Leave no weight gathered or in flight, and no trace. The old trace's lists are replaced, not emptied."""
    partitioner.partition_all_parameters()
    coordinator = partitioner.get_param_coordinator()
    if coordinator.is_invalid_trace():
        coordinator._clear_trace_structures()
    else:
        coordinator._invalidate_trace()


@contextmanager
def _lifted(hooks: Sequence[RemovableHandle]) -> Iterator[None]:
    """Take the hooks off, then put the same ones back in their order. Registering them again would end the trace."""
    tables: dict[int, Any] = {id(table): table for hook in hooks if (table := hook.hooks_dict_ref()) is not None}
    before = [(table, dict(table)) for table in tables.values()]
    ids = {hook.id for hook in hooks}
    for table, entries in before:
        for key in entries.keys() & ids:
            del table[key]
    try:
        yield
    finally:
        for table, entries in before:
            restored = {key: hook for key, hook in entries.items() if key in ids or key in table} | table
            table.clear()
            table.update(restored)
