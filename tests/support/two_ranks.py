"""Run by torchrun: `grpo.py`, after which each rank reports the engine that it really used."""

import json
import sys
from pathlib import Path

from open_r1 import grpo
from open_r1.cli import run_command


class ReportingTrainer(grpo.Qwen2VLGRPOTrainer):
    def train(self, **options):
        super().train(**options)
        partitioned = sum(p.numel() == 0 for p in self.model.parameters())
        report = {"engine": type(self.model_wrapped).__name__, "partitioned": partitioned}
        Path(self.args.output_dir, f"rank{self.args.process_index}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    grpo.Qwen2VLGRPOTrainer = ReportingTrainer
    sys.exit(run_command(grpo.main, sys.argv[1:]))
