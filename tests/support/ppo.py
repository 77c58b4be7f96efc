"""PPO from its paper, in plain transformers: one completion and one token at a time, with none of our code."""

import statistics

import torch

from tests.support import plain
from tests.support.checkpoints import load, load_with_random_head

GAMMA, LAMBDA, BETA, CLIP, VALUE_CLIP, RATE, CRITIC_RATE = 0.9, 0.8, 0.3, 0.05, 0.02, 0.04, 0.02
STEPS, EPOCHS, MINI_BATCHES, WARM_UP = 2, 2, 2, 3
# So large an epsilon keeps Adam from blowing rounding errors up.
FLAGS = (
    f"--gamma={GAMMA} --lam={LAMBDA} --kl_coef={BETA} --cliprange={CLIP} --cliprange_value={VALUE_CLIP} "
    f"--learning_rate={RATE} --critic_learning_rate={CRITIC_RATE} --max_steps={STEPS} --num_ppo_epochs={EPOCHS} "
    f"--num_mini_batches={MINI_BATCHES} --warmup_steps={WARM_UP} --adam_epsilon=0.1 "
    "--max_grad_norm=2 --num_generations=2"
).split()


def advantages(rewards, values, gamma=GAMMA, lam=LAMBDA):
    """As the paper's sum, and not by recursion."""
    values = [*values, 0]
    errors = [reward + gamma * values[t + 1] - values[t] for t, reward in enumerate(rewards)]
    return [sum((gamma * lam) ** k * error for k, error in enumerate(errors[t:])) for t in range(len(rewards))]


def share_of_rate(update):
    updates = STEPS * EPOCHS * MINI_BATCHES
    return update / WARM_UP if update < WARM_UP else (updates - update) / (updates - WARM_UP)


class PlainPPO:
    def __init__(self, folder, rows):
        (self.policy, self.processor), self.reference = load(folder), load(folder)[0]
        self.critic = load_with_random_head(folder)[0]
        self.optimizers = [torch.optim.Adam(model.parameters(), eps=0.1) for model in (self.policy, self.critic)]
        self.rows, self.updates = rows, 0

    def log_probs(self, model, record):
        return plain.log_probs(model, self.processor, self.rows[record["row"]], record["completion_ids"])[0]

    def values(self, record):
        return plain.values(self.critic, self.processor, self.rows[record["row"]], record["completion_ids"])[:-1]

    @torch.no_grad()
    def judge(self, record):
        old, values = self.log_probs(self.policy, record), self.values(record)
        rewards = (-BETA * (old - self.log_probs(self.reference, record))).tolist()
        rewards[-1] += sum(record["rewards"].values())
        estimates = torch.tensor(advantages(rewards, values.tolist()))
        return record | {"old": old, "values": values, "estimates": estimates, "returns": estimates + values}

    def step(self, records):
        """The mean of each metric over the step's updates."""
        judged = list(map(self.judge, records))
        everything = torch.cat([own["estimates"] for own in judged])
        for own in judged:
            own["advantages"] = (own["estimates"] - everything.mean()) / everything.std(correction=0)
        size = len(judged) // MINI_BATCHES
        logs = [self.update(judged[at : at + size]) for _ in range(EPOCHS) for at in range(0, len(judged), size)]
        means = {name: statistics.mean(log[name] for log in logs) for name in logs[0]}
        return means, [own["advantages"].mean().item() for own in judged]

    def update(self, batch):
        policy, value, clipped = [], [], []
        for own in batch:
            ratios = (self.log_probs(self.policy, own) - own["old"]).exp()
            for ratio, gain in zip(ratios, own["advantages"], strict=True):
                policy.append(-min(ratio * gain, ratio.clamp(1 - CLIP, 1 + CLIP) * gain))
            for new, old, target in zip(self.values(own), own["values"], own["returns"], strict=True):
                is_far = abs(new - old) > VALUE_CLIP
                held = old + VALUE_CLIP * (new - old).sign().detach() if is_far else new
                value.append(max((new - target) ** 2, (held - target) ** 2) / 2)
                clipped.append(float((held - target) ** 2 > (new - target) ** 2))
        losses, norms = [sum(own) / len(own) for own in (policy, value)], []
        for loss, optimizer, rate in zip(losses, self.optimizers, (RATE, CRITIC_RATE), strict=True):
            loss.backward()
            norms.append(torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 2).item())
            optimizer.param_groups[0]["lr"] = rate * share_of_rate(self.updates)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        self.updates += 1
        critics = {"value_loss": losses[1].item(), "critic/grad_norm": norms[1]}
        return {"loss": losses[0].item(), **critics, "critic/clip_ratio": statistics.mean(clipped)}
