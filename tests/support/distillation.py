"""Tiny teachers, and distillation with plain transformers."""

import torch
import transformers as tf

from tests.support import plain
from tests.support.checkpoints import auto_class, load


def save_teacher(student, folder, padding=0):
    """A larger model with other weights and the student's tokenizer, and perhaps more rows in its output layer."""
    config, processor = tf.AutoConfig.from_pretrained(student), load(student)[1]
    text = config.get_text_config()
    text.intermediate_size, text.vocab_size = 2 * text.intermediate_size, text.vocab_size + padding
    torch.manual_seed(3)
    model = auto_class(config).from_config(config)
    with torch.no_grad():
        for parameter in (parameter for parameter in model.parameters() if parameter.dim() > 1):
            parameter.normal_(std=parameter[0].numel() ** -0.5)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def next_token_logits(model, processor, row, completion):
    return model(**plain.whole_inputs(processor, row, completion)).logits[0, -len(completion) - 1 : -1]


def divergences(student_logits, teacher_logits, completion, beta=1.0, divergence="full"):
    size = min(student_logits.size(1), teacher_logits.size(1)) if divergence == "full" else None
    student, teacher = (torch.distributions.Categorical(logits=x[:, :size]) for x in (student_logits, teacher_logits))
    kl = torch.distributions.kl_divergence
    if divergence == "sampled":
        own, theirs = (side.log_prob(torch.tensor(completion)) for side in (student, teacher))
        return (own - theirs).detach() * (own - own.detach()).exp()
    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = torch.distributions.Categorical(beta * teacher.probs + (1 - beta) * student.probs)
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


def backpropagate(student, teacher, rows, rollouts, teacher_rows=None, grpo_weight=0, temperature=1, **options):
    """Add one step's gradient, and return its divergence. Each model comes with its processor."""
    tokens, total = sum(len(rollout["completion_ids"]) for rollout in rollouts), 0
    for rollout in rollouts:
        row, completion = rollout["row"], rollout["completion_ids"]
        with torch.no_grad():
            theirs = next_token_logits(*teacher, (teacher_rows or rows)[row], completion) / temperature
        own = next_token_logits(*student, rows[row], completion) / temperature
        loss = divergences(own, theirs, completion, **options).sum() / tokens
        log_probs = own.log_softmax(-1)[range(len(completion)), completion]
        (loss - grpo_weight * rollout["advantage"] * log_probs.sum() / tokens).backward()
        total += loss.item()
    return total
