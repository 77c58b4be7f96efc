"""Train with GRPO: `torchrun src/open_r1/grpo.py FLAGS`, `python -m open_r1.grpo FLAGS` or `open-r1 grpo FLAGS`."""

import sys
from collections.abc import Sequence

from open_r1.cli import run_command
from open_r1.engines.failures import failing_together
from open_r1.rewards.lookup import find_rewards, needs_solution
from open_r1.runs.checkpoints import find_checkpoint
from open_r1.runs.folder import RunFolder
from open_r1.trainer import GRPOConfig, Qwen2VLGRPOTrainer, Qwen2VLGRPOVLLMTrainer
from open_r1.trainer.arguments import Arguments, parse_arguments
from open_r1.trainer.memory import advising_on_memory
from open_r1.trainer.resuming import replaces_a_run


def main(argv: Sequence[str]) -> str:
    given = parse_arguments(argv, GRPOConfig, prog="open-r1 grpo")
    with failing_together():
        trainer = _train(given)
        trainer.accelerator.wait_for_everyone()
    if "wandb" in given.training.report_to:
        import wandb

        wandb.finish()
    trainer.accelerator.end_training()
    return f"Trained for {trainer.state.global_step} steps. The model is in {given.training.output_dir}"


def _train(given: Arguments) -> Qwen2VLGRPOTrainer:
    script, model, training = given.script, given.model, given.training
    checkpoint = find_checkpoint(training.resume_from_checkpoint, training.output_dir)
    overwrites = replaces_a_run(training, model.model_name_or_path, checkpoint, script.overwrite_output_dir)
    training.resume_from_checkpoint = checkpoint
    rewards = find_rewards(script.reward_funcs, training.max_completion_length)
    train_rows, eval_rows = script.open_data(
        needs_solution(rewards), with_eval=training.do_eval or training.eval_on_start
    )

    with advising_on_memory(training, model.use_peft, phase=lambda: "start-up"):
        trainer = (Qwen2VLGRPOVLLMTrainer if training.use_vllm else Qwen2VLGRPOTrainer)(
            model=model.model_name_or_path,
            reward_funcs=rewards,
            args=training,
            train_dataset=train_rows,
            eval_dataset=eval_rows,
            peft_config=model.peft_config(),
            quantization_config=model.quantization_config(training.bf16, training.use_vllm),
            run_settings=given.settings,
        )
    if overwrites and training.should_save:  # only now, when nothing is left to refuse
        RunFolder(training.output_dir).clear()
    with advising_on_memory(training, model.use_peft, phase=lambda: trainer.meter.phase_name):
        trainer.train(resume_from_checkpoint=checkpoint)
        trainer.save_model()  # first, because --bf16_full_eval rounds the weights in place
        if training.do_eval and training.eval_strategy == "no":
            trainer.evaluate()
    return trainer


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
