"""A backward pass in Python, for the stand-in GPU. torch's engine asks the driver for each device's stream."""

import heapq
import itertools
from collections import Counter, defaultdict

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge


class Backend:
    """Runs torch's own nodes and tensor hooks. It frees no saved tensor, and leaves graphs on the CPU to `real`."""

    def __init__(self, real):
        self._real, self._task_ids, self.task_id = real, itertools.count(1 << 40), -1

    def __getattr__(self, name):
        return getattr(self._real, name)

    def run_backward(
        self, outputs, gradients, keep_graph, create_graph, inputs, allow_unreachable, accumulate_grad, **newer
    ):
        roots, wanted = ([_edge(tensor) for tensor in tensors] for tensors in (outputs, inputs or ()))
        senders = _count_senders([node for node, _ in roots])
        if not any(meta.device.type == "cuda" for node in senders for meta in node._input_metadata):
            options = {"allow_unreachable": allow_unreachable, "accumulate_grad": accumulate_grad, **newer}
            return self._real.run_backward(outputs, gradients, keep_graph, create_graph, inputs, **options)
        # Checkpointing recomputes once for each task.
        outer, self.task_id = self.task_id, next(self._task_ids)
        try:
            with torch.set_grad_enabled(create_graph):
                found = _propagate(zip(roots, gradients, strict=True), senders, wanted, accumulate_grad)
        finally:
            self.task_id = outer
        if not allow_unreachable and any(gradient is None for gradient in found):
            raise RuntimeError("One of the differentiated Tensors appears to not have been used in the graph.")
        return None if accumulate_grad else found


def _edge(tensor):
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _count_senders(roots):
    senders, unvisited = Counter(dict.fromkeys(roots, 0)), list(set(roots))
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            if node is not None:
                unvisited += [] if node in senders else [node]
                senders[node] += 1
    return senders


def _propagate(seeds, senders, wanted, accumulates):
    received, found, order = defaultdict(dict), dict.fromkeys(wanted), itertools.count()

    def send(node, slot, gradient):
        meta = node._input_metadata[slot]
        gradient = gradient.sum_to_size(meta.shape).to(meta.device, meta.dtype)
        received[node][slot] = received[node][slot] + gradient if slot in received[node] else gradient

    for edge, gradient in seeds:
        send(*edge, gradient)
    ready = sorted((-node._sequence_nr(), next(order), node) for node, count in senders.items() if not count)
    while ready:
        node = heapq.heappop(ready)[-1]
        gradients = _after_hooks(node, received.pop(node, {}))
        found |= {(node, slot): gradient for slot, gradient in enumerate(gradients) if (node, slot) in found}
        if hasattr(node, "variable") and not (accumulates and (not wanted or (node, 0) in found)):
            continue
        for (target, slot), gradient in zip(node.next_functions, _apply(node, gradients), strict=False):
            if target is not None:
                if gradient is not None:
                    send(target, slot, gradient)
                senders[target] -= 1
                if not senders[target]:
                    heapq.heappush(ready, (-target._sequence_nr(), next(order), target))
    return tuple(found[edge] for edge in wanted)


def _after_hooks(node, by_slot):
    hooks = {0: node.variable._backward_hooks} if hasattr(node, "variable") else node.metadata.get("tensor_hooks", {})
    for slot in by_slot:
        for hook in (hooks.get(slot) or {}).values():
            changed = hook(by_slot[slot])
            by_slot[slot] = by_slot[slot] if changed is None else changed
    return [by_slot.get(slot) for slot in range(len(node._input_metadata))]


def _apply(node, gradients):
    """A gradient, or None, for each of the node's `next_functions`."""
    if not isinstance(node, BackwardCFunction):
        results = node(*gradients)
        return results if isinstance(results, tuple) else (results,)
    filled = [
        torch.zeros(meta.shape, dtype=meta.dtype, device=meta.device) if gradient is None and meta.shape else gradient
        for gradient, meta in zip(gradients, node._input_metadata, strict=True)
    ]
    results = node.apply(*filled)
    # A custom function answers for every argument, but only tensors have edges.
    results = results if isinstance(results, tuple) else (results,)
    needed = iter([result for result, needs in zip(results, node.needs_input_grad, strict=False) if needs])
    return [None if target is None else next(needed) for target, _ in node.next_functions]
