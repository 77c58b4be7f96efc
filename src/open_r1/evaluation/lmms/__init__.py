"""Named benchmarks, on lmms-eval. Its tasks bring the data, the prompts and the scoring, and we bring the answers."""

from typing import Any

MODEL_NAME = "open_r1"


def manifest() -> Any:
    """Register `--model open_r1`. Every command of lmms-eval calls this, so it imports nothing more of ours."""
    from lmms_eval.models.registry_v2 import ModelManifest

    return ModelManifest(MODEL_NAME, chat_class_path="open_r1.evaluation.lmms.model.OpenR1")
