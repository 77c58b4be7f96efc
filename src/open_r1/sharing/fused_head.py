"""Log-probs and entropies from logits in one kernel of TRL's, which writes no fp32 copy of the logits.

It is Triton's, which needs a C compiler at run time. Without one, the plain form in `head.py` runs.
"""

import functools
import logging

import torch
from torch import Tensor

from open_r1.sharing.kernel_checks import outside_any_pass
from open_r1.utils.errors import first_line
from open_r1.utils.processes import rank_logger

logger = logging.getLogger(__name__)

_TOLERANCE = 0.02  # of the relative error. A gradient that is rounded to bf16 gives 0.002


def fused_scores(logits: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """The tokens' log-probs and the entropies, in fp32."""
    from trl.kernels import selective_log_softmax_and_entropy

    return selective_log_softmax_and_entropy(logits, tokens, temperature)


@functools.cache
def fused_head_works(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernel runs here, and agrees with the plain form."""
    if device.type != "cuda":
        return False
    try:
        error = relative_error(device, dtype)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # noqa: BLE001 (Triton's errors have no base of their own)
        logger.info(f"Log-probs are computed without TRL's fused kernel, which cannot run: {first_line(failure):.200}")
        return False
    if not error < _TOLERANCE:
        rank_logger.warning(
            f"TRL's fused kernel for log-probs differs from the plain form by {error:.0%}. Not using it."
        )
    return error < _TOLERANCE


def relative_error(device: torch.device, dtype: torch.dtype) -> float:
    """The worst of the kernel's two outputs and its gradient, against the plain form in fp32 on the CPU."""
    with outside_any_pass():
        generator, temperature = torch.Generator().manual_seed(0), 0.7
        logits = (3 * torch.randn(5, 2500, generator=generator)).to(dtype)  # more than two of its blocks
        tokens, weights = torch.randint(2500, (5,), generator=generator), torch.randn(2, 5, generator=generator)

        def plain(logits: Tensor) -> tuple[Tensor, Tensor]:
            log_probs = (logits / temperature).log_softmax(dim=-1)
            return log_probs.gather(1, tokens.unsqueeze(1)).squeeze(1), -(log_probs.exp() * log_probs).sum(dim=-1)

        sides = []
        fused = functools.partial(fused_scores, tokens=tokens.to(device), temperature=temperature)
        for scores, given in ((plain, logits.float()), (fused, logits.to(device))):
            outputs = torch.stack(scores(given := given.detach().requires_grad_()))
            (gradient,) = torch.autograd.grad(outputs, given, weights.to(given.device))
            sides.append([part.detach().cpu().float() for part in (*outputs, gradient)])
    return torch.stack([(actual - true).norm() / true.norm() for true, actual in zip(*sides, strict=True)]).max().item()
