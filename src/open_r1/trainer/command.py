"""What every training command does, once its flags are read."""

from typing import Any

from open_r1.config.arguments import Arguments, RewardArguments
from open_r1.config.memory_advice import advising_on_memory
from open_r1.data.layouts import layout_version_of
from open_r1.data.replies import replies_of
from open_r1.distributed.failures import exiting_together
from open_r1.rewards.lookup import find_rewards, needs_solution
from open_r1.runs.checkpoints import checkpoint_to_resume, manifest
from open_r1.runs.folder import RunFolder
from open_r1.runs.history import warn_of_unused_changes
from open_r1.runs.resuming import finished_run, replaces_a_run
from open_r1.tools.options import has_environment
from open_r1.trainer.assembly import FOLLOW_THE_PROMPTS
from open_r1.utils.processes import Processes


def train(given: Arguments, trainer_class: Any) -> str:
    training = given.training
    folder, processes = RunFolder(training.output_dir), Processes.of(training)
    with exiting_together(), folder.in_use(trainer_class.command, processes):
        trainer, outcome = _train(given, trainer_class, folder)
        trainer.push_final_model()
        trainer.accelerator.wait_for_everyone()
    if "wandb" in training.report_to:
        import wandb

        wandb.finish()
    trainer.accelerator.end_training()
    return f"{outcome} The model is in {training.output_dir}"


def _train(given: Arguments, trainer_class: Any, folder: RunFolder) -> tuple[Any, str]:
    script, model, training = given.script, given.model, given.training
    folder.refuse_to_destroy()
    checkpoint, overwrites = None, False
    if not (finished := finished_run(training)):
        checkpoint = checkpoint_to_resume(training.resume_from_checkpoint, training.output_dir)
        overwrites = replaces_a_run(training, given.models_read, checkpoint, script.overwrite_output_dir)
        training.resume_from_checkpoint = checkpoint
    resumed = finished or (manifest(checkpoint) if checkpoint else {})
    script.layout_version = script.layout_version or layout_version_of(resumed.get("settings", {}))
    given.settings["layout_version"] = script.layout_version
    rewards: dict[str, Any] = {}
    reads_solution = False
    if isinstance(script, RewardArguments) and script.reward_funcs is not None:
        rewards["reward_funcs"] = find_rewards(script.reward_funcs, training.max_completion_length, training)
        reads_solution = needs_solution(rewards["reward_funcs"])
    elif isinstance(script, RewardArguments):
        rewards["reward_funcs"], reads_solution = FOLLOW_THE_PROMPTS, not has_environment(training)
    train_rows, eval_rows = script.open_data(
        reads_solution,
        with_eval=training.do_eval or training.eval_on_start,
        needs_question=not has_environment(training),
        replies=replies_of(trainer_class.command, training),
        may_lack_split=training.eval_strategy == "no" and not training.eval_on_start,  # R1-V's configs say `do_eval`
    )
    folder.refuse_to_destroy(source.name for rows in (train_rows, eval_rows) if rows for source in rows.sources)

    with advising_on_memory(training, model.use_peft, phase=lambda: "start-up"):
        trainer = trainer_class(
            model=model.model_name_or_path,
            args=training,
            train_dataset=train_rows,
            eval_dataset=eval_rows,
            peft_config=model.peft_config(),
            quantization_config=model.quantization_config(training.bf16, getattr(training, "use_vllm", False)),
            run_settings=given.settings,
            **rewards,
        )
    if finished:  # and the constructor has found it to be this run
        warn_of_unused_changes(finished["step"], trainer._run.identity.resumption.changed)
        return trainer, f"The run had finished at step {finished['step']}."
    trainer.accelerator.wait_for_everyone()  # so that no process is still reading the folder
    if overwrites and training.should_save:  # only now, when nothing is left to refuse
        folder.clear()
    with advising_on_memory(training, model.use_peft, phase=lambda: trainer.meter.phase_name):
        with trainer._interruptions.catching_signals():  # also between the two
            trainer.train(resume_from_checkpoint=checkpoint)
            if trainer._recorder.had_finished:
                return trainer, f"The run had finished at step {trainer.state.global_step}."
            trainer.save_model()  # first, because --bf16_full_eval rounds the weights in place
        if training.do_eval and training.eval_strategy == "no" and eval_rows is not None:
            trainer.evaluate()
            trainer.create_model_card()  # now with its score
    return trainer, f"Trained for {trainer.state.global_step} steps."
