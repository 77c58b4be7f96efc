"""Several turns on real processes, where the ranks are at different turns and only some get images."""

import pytest

from tests.support import data, plain, turns
from tests.support.checkpoints import load
from tests.support.decoding import FELL_BACK
from tests.support.launching import ONE_STEP, SHARDED, case, train_under
from tests.support.training import metrics, rollouts


class Uneven(turns.Pictures):
    """Row 0 ends at once, and so its rank has no observation in the first step."""

    def reset(self, solution):
        self.steps, self.ends_at_once = [], solution.split()[1] == "0"

    def step(self, text):
        return None if self.ends_at_once else super().step(text)


TURNS = [f"--environment={__name__}:Uneven", "--max_turns=3", "--max_turn_length=5", "--max_completion_length=300"]


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        case("zero3", "--decoding=graph"),
        case("ddp", "--max_tokens_per_pass=100"),
        case("ddp", "--ulysses_size=2"),
        case("zero2", ""),
        case("zero3", "--freeze_vision"),
        case("zero3", SHARDED),
        case("fsdp2_full_shard", "--decoding=graph"),
        case("fsdp2_full_shard", f"{SHARDED} --freeze_vision"),
    ],
)
def test_ranks_at_different_turns_take_the_plain_gradient_step(checkpoint, tmp_path, engine, flags):
    """No row has an image of its own. The second step shows that no rank fell behind."""
    sizes, run = [[]] * 4, tmp_path / "run"
    given = [*ONE_STEP, *TURNS, "--max_steps=2", "--save_strategy=steps", "--save_steps=1", *flags.split()]
    _, err = train_under(engine, checkpoint(), data.write_r1v_file(tmp_path / "data", sizes), run, *given)
    records = [record for record in rollouts(run) if record["step"] == 1]
    assert len(metrics(run)) == 2 and FELL_BACK not in err
    assert {one["row"] for one in records if any(turn["images"] for turn in one["turns"])} == {1}

    model, processor = load(checkpoint())
    turns.backpropagate_advantages(model, processor, data.r1v_rows(sizes), records, run)
    trained = dict(load(run / "checkpoint-1")[0].named_parameters())
    expected = {n: g for n, g in plain.gradients(model).items() if not ("freeze" in flags and "visual" in n)}
    update = {name: (before - trained[name]).detach() for name, before in model.named_parameters() if name in expected}
    plain.assert_same_gradients(update, expected, tolerance=1e-3)


@pytest.mark.parametrize(
    ("engine", "command", "flags"),
    [case("zero3", "ppo", ""), case("zero3", "grpo", f"--share_prompt=false {SHARDED}")],
)
def test_ranks_at_different_turns_train_and_validate(checkpoint, tmp_path, engine, command, flags):
    rows, run = data.write_r1v_file(tmp_path / "data", data.ONE_IMAGE_EACH), tmp_path / "run"
    given = [*TURNS, "--max_steps=2", "--shuffle_dataset=false", "--eval_strategy=steps", f"--eval_dataset_name={rows}"]
    given += ["--eval_steps=2", "--per_device_eval_batch_size=1"]
    train_under(engine, checkpoint(), rows, run, *given, *flags.split(), COMMAND=command)
    assert all(log["grad_norm"] > 0 and log["completions/mean_turns"] > 1 for log in metrics(run))
    assert len(data.read_jsonl(run / "validation" / "step-2" / "predictions.jsonl")) == 4
