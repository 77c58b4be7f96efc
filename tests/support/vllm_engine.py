"""Starts a real colocated engine on the checkpoint in argv, syncs it, and prints what happened as JSON."""

import json
import sys
import weakref

import pytest
import torch

from open_r1.runs.saved_model import files_for_vllm
from open_r1.sampling.vllm.colocated import ColocatedVLLM, EngineSettings
from open_r1.utils.processes import ONE_PROCESS
from tests.support.checkpoints import load


def main(checkpoint):
    policy, processor = load(checkpoint)
    settings = EngineSettings(torch.float32, context_length=256, most_images=1, sequences=2)
    engine = ColocatedVLLM(
        policy.config, processor, settings, torch.device("cpu"), ONE_PROCESS, files_for_vllm(checkpoint)
    )
    (model,) = engine.llm.apply_model(lambda model: model)
    calls, storages, held, load_weights = [], weakref.WeakSet(), [], model.load_weights
    model.load_weights = lambda weights: calls.append(1) or load_weights(weights)

    def gathered():
        for name, weight in policy.named_parameters():
            held.append(len(storages))
            storages.add((whole := weight.detach().clone()).untyped_storage())
            yield name, whole

    engine.load_weights(gathered)
    report = {"calls": len(calls), "most_held": max(held), "key": engine.llm.llm_engine.vllm_config.compute_hash()}
    named = list(policy.named_parameters())
    lacked = "model.language_model.layers.0.mlp.down_proj.bias"  # vLLM passes over it in silence
    with pytest.raises(RuntimeError, match=f"no place for the weight {lacked}"):
        engine.load_weights(lambda: [*named, (lacked, torch.zeros(1))])
    with pytest.raises(RuntimeError, match="No weight reached vLLM's visual"):
        engine.load_weights(lambda: named[1:])
    engine.close()
    print("REPORT", json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])
