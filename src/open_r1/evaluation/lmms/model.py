"""`lmms-eval --model open_r1`: our answers, under lmms-eval's own command."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lmms_eval.api.model import lmms

from open_r1.evaluation.flags import AnsweringFlags
from open_r1.evaluation.jobs import respondents_of
from open_r1.evaluation.lmms.jobs import Generation, plan_benchmark
from open_r1.evaluation.lmms.rows import TaskRows
from open_r1.evaluation.lmms.scoring import in_turn
from open_r1.evaluation.running import Answering, attention_of, loading, resolve_dtype
from open_r1.utils.errors import UsageError
from open_r1.utils.flags import REQUIRED, flag
from open_r1.utils.processes import ONE_PROCESS

Key = tuple[str, int]  # a task's name and a document's id


@dataclass(kw_only=True)
class ModelArguments(AnsweringFlags):
    """The keys of lmms-eval's --model_args."""

    model_name_or_path: str = flag(REQUIRED, "A model or a LoRA adapter.", aliases=["--pretrained"])


class OpenR1(lmms):
    """Takes `pretrained`, and the flags of `open-r1 eval` that say how a checkpoint is asked."""

    is_simple = False

    def __init__(self, device: str | None = None, batch_size: int | str = 1, **arguments: Any) -> None:
        super().__init__()
        if str(batch_size) not in ("1", "auto"):  # 1 is lmms-eval's default, and would waste the sampler
            arguments["batch_size"] = batch_size
        argv = [f"--{name}={value}" for name, value in arguments.items()]
        self._flags = flags = ModelArguments.parse(argv, "as a model of lmms-eval", "model_name_or_path")
        flags.refuse_with_benchmarks("lmms-eval")
        if flags.output_dir:
            raise UsageError("output_dir has no effect here. Use lmms-eval's --output_path.")
        if flags.use_vllm and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise UsageError("For vLLM in several processes, use torchrun -m open_r1 eval --benchmarks.")
        own_gpu = f"cuda:{os.environ.get('LOCAL_RANK', '0')}" if torch.cuda.is_available() else "cpu"
        self.device = torch.device(own_gpu if device in (None, "cuda") else str(device))
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        resolve_dtype(flags, self.device, ONE_PROCESS)
        (self._respondent,) = respondents_of(flags, {"": flags.model_name_or_path}).values()

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        by_task: dict[str, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
        for request in requests:  # one that is to be repeated comes several times
            by_task[request.task_name][request.doc_id].append(request)
        flags, planned = self._flags, {}
        for name, by_id in by_task.items():
            first = next(iter(by_id.values()))[0]
            _, messages_of, options, _, _, split = first.args
            rows = {name: TaskRows(self.task_dict[name][split], list(by_id), messages_of)}
            generation = Generation.of(name, [options or {}], first.repeats)
            (planned[name],) = plan_benchmark(name, rows, generation, self._respondent, flags, ONE_PROCESS)
        answers: dict[Key, list[str]] = defaultdict(lambda: [""])  # which is a bad row's
        jobs = [asked.job for asked in planned.values()]
        with loading(jobs, flags, attention_of(flags, self.device), self.device, ONE_PROCESS) as loaded:
            for name, asked in planned.items():
                ids = list(by_task[name])
                for record in Answering(asked.job, loaded, flags, ONE_PROCESS).records(name, asked.records):
                    replies = (record, *record.get("samples", ()))
                    answers[name, ids[record["row"]]] = [reply["answer"] or "" for reply in replies]
        return list(in_turn(requests, lambda *key: answers[key]))

    def loglikelihood(self, requests: Any) -> Any:
        raise UsageError("open_r1 answers only tasks of the type generate_until.")

    generate_until_multi_round = loglikelihood
