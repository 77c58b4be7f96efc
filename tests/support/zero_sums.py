"""Under each shipped ZeRO config, sums a gradient of 1 and 64 of 2⁻⁹, which bf16 would round away. Prints the sums.

Each backward pass spans two calls of the model, and only the later one uses the weight that is read.
"""

import json
from pathlib import Path

import deepspeed
import torch

from open_r1.distributed.settings import _deepspeed_config

GIVEN = {"zero_allow_untested_optimizer": True, "gradient_accumulation_steps": 65, "gradient_clipping": 0}
GIVEN |= {"train_batch_size": 130, "train_micro_batch_size_per_gpu": 1}


class TwoLayers(torch.nn.ModuleList):
    def forward(self, layer, inputs):
        return self[layer](inputs).sum()


def summed(name):
    config = _deepspeed_config(name, on_cpu=True) | GIVEN
    config["bf16"]["enabled"], config["fp16"]["enabled"] = True, False
    zero = config["zero_optimization"]
    zero.update({key: 10 for key, value in zero.items() if value == "auto"})
    model = TwoLayers(torch.nn.Linear(64, 1, bias=False) for _ in range(2))
    torch.nn.init.zeros_(model[1].weight)
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1), config=config)[0]
    for gradient in (1, *[2**-9] * 64):
        inputs = torch.full((1, 64), -gradient, dtype=torch.bfloat16)
        engine.backward(engine(0, inputs) + engine(1, inputs), scale_wrt_gas=False)
        engine.step()
    return deepspeed.utils.safe_get_full_fp32_param(model[1].weight)[0, 0].item()


if __name__ == "__main__":
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    sums = [summed(file.stem) for file in Path("local_scripts").glob("zero*.json")]
    if torch.distributed.get_rank() == 0:
        print("SUMS", json.dumps(sums))
