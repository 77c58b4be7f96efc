"""An RL trainer's arguments, and every check of them that needs no weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from transformers import TrainerState

from open_r1.config import checks
from open_r1.config.grpo import GRPOConfig
from open_r1.config.sampling import requested_sampling, within_context
from open_r1.data.examples import Examples
from open_r1.data.levels import DEFAULT_LEVELS
from open_r1.data.options import DataOptions
from open_r1.data.splits import Split
from open_r1.data.turns import ENVIRONMENT, environment_reward
from open_r1.dataset.rehearsal import default_reward_names
from open_r1.distributed.interruptions import Interruptions
from open_r1.modeling.scalar import refuse_reward_model
from open_r1.rewards.calling import check_signatures
from open_r1.rewards.compute_score import with_trl_signature
from open_r1.rewards.judge import ask_test_questions
from open_r1.rewards.lookup import find_rewards, is_built_in, is_function, solution_check
from open_r1.rewards.tasks import TaskRewards
from open_r1.rl.functions import ARGUMENTS, UserFunctions, function_name
from open_r1.rl.samplers import RolloutSampler
from open_r1.runs.options import RolloutOptions, completions_in_a_step, options_of
from open_r1.runs.setup import RunSetup
from open_r1.sampling.settings import SamplingSettings
from open_r1.tools.functions import tool_name
from open_r1.tools.interaction import interaction_of, reward_column_names
from open_r1.tools.options import TurnOptions, has_environment, is_paid_by_environment
from open_r1.utils.errors import UsageError
from open_r1.utils.processes import Processes

FOLLOW_THE_PROMPTS = object()  # in the place of `reward_funcs`, from a command that was given none


@dataclass(frozen=True)
class TrainerArguments:
    """What an RL trainer's constructor was given."""

    model: Any
    reward_funcs: Any
    args: Any
    train_dataset: Any
    eval_dataset: Any
    processing_class: Any
    keywords: Mapping[str, Any]  # ours, which override `args`
    trl_arguments: Mapping[str, Any]
    run_settings: Mapping[str, Any]

    @property
    def given_rewards(self) -> list[Any] | None:
        """The rewards as a list, or None if they are to follow the prompts."""
        if self.reward_funcs is FOLLOW_THE_PROMPTS:
            return None
        given = self.reward_funcs or []
        return list(given) if isinstance(given, list | tuple) else [given]

    @property
    def overrides(self) -> dict[str, Any]:
        """The keywords that were given, as flags would give them."""
        given = {name: value for name, value in self.keywords.items() if value is not None}
        given.pop("environment_factory", None)  # which no flag can name
        naming: dict[str, Any] = dict.fromkeys([*ARGUMENTS, "environment", "history_func"], function_name)
        naming["tools"] = lambda tools: list(map(tool_name, tools))
        return {name: naming[name](value) if name in naming else value for name, value in given.items()}


class ResolvedArguments:
    """Arguments that have passed every check that needs no weights."""

    def __init__(
        self,
        arguments: TrainerArguments,
        command: str,
        sampler_class: type[RolloutSampler],
        needs_rewards: bool,
        trainer_state: Callable[[], TrainerState],
    ) -> None:
        args, keywords = arguments.args, arguments.keywords
        if isinstance(args, GRPOConfig):  # a keyword may have brought an environment
            args.follow_turns(TurnOptions.of(SimpleNamespace(**keywords), args))
        overrides = arguments.overrides
        attention = overrides.pop("attn_implementation", None)
        options = replace(options_of(args), **overrides)
        turns = _check_flags(arguments, options, needs_rewards)
        self.interruptions = Interruptions(Processes.of(args))
        named = {flag: keywords[flag] or getattr(options, flag) for flag in ARGUMENTS}
        self.functions = UserFunctions.find(named, trainer_state)
        checks.check_functions(args, options, self.functions, sampler_class.is_vllm)
        if isinstance(arguments.model, str):
            refuse_reward_model(arguments.model)
        checks.check_arguments(args, options, checks.uses_peft(arguments.model, arguments.trl_arguments))

        self.run = run = RunSetup(
            command,
            arguments.model,
            arguments.processing_class,
            args,
            options,
            arguments.trl_arguments,
            {**arguments.run_settings, **arguments.overrides},
            attention,
        )
        run.interaction = interaction_of(turns, run.setup.encoder, run.setup.config, keywords["environment_factory"])
        checks.check_turns(args, options, run.interaction)

        train, evaluation = _datasets(arguments, run)
        rewards = _named_rewards(arguments, run, train)
        if environment_reward in rewards and not has_environment(turns):
            raise UsageError(f"--reward_funcs {ENVIRONMENT} needs --environment.")
        self._set_rewards(rewards, train, evaluation, needs_rewards)

        sampling = requested_sampling(args, run.setup.encoder)
        earlier = run.resumed_manifest.get("settings", {})
        has_same_rewards = bool(earlier) and earlier.get("reward_funcs") == run.identity.settings.get("reward_funcs")
        self.example_ids = run.check_rows(
            train,
            evaluation,
            solution_flaw=solution_check(rewards),
            rewards=self.task_rewards,
            trains=True,
            allows_unpaid=options.allow_unpaid_answers or has_same_rewards or not needs_rewards,
            measures_prompts=sampler_class.is_vllm or not sampling.max_new_tokens,  # for the context length
        )
        checks.check_best_metric(args, self.rewards, isinstance(evaluation, Mapping), run.rows.checked[-1].tasks)
        self.check_rows()

        self.sampling: SamplingSettings = within_context(sampling, run.setup.config, run.rows.checked)
        args.max_completion_length = args.max_completion_length or self.sampling.max_new_tokens
        run.identity.check_order(
            {
                "the prompts sampled together": args.generation_batch_size // args.num_generations,
                "the completions in a step": completions_in_a_step(args),
                "--num_generations": args.num_generations,
                "--num_iterations": args.num_iterations,
            }
        )
        ask_test_questions(self.task_rewards.functions)
        self.sampler: RolloutSampler = sampler_class(run, self.sampling, arguments.model)

    def _set_rewards(self, named: list[Any], train: Any, evaluation: Any, needs_rewards: bool) -> None:
        """Set the reward's terms: those that are `named`, the environment's own, and those of the rows' tasks."""
        args, options, interaction = self.run.args, self.run.options, self.run.interaction
        own_rewards = interaction.own_rewards(named) if interaction else []
        if needs_rewards and not (named or own_rewards):
            raise UsageError("--reward_funcs is empty, and no environment has a `get_reward`.")
        weights = args.reward_weights and [*args.reward_weights, *[1.0] * len(own_rewards)]
        datasets = [train, *(evaluation.values() if isinstance(evaluation, Mapping) else [evaluation])]
        tasks = [task for rows in datasets if isinstance(rows, Examples) for task in rows.task_settings]
        self.task_rewards = TaskRewards([*named, *own_rewards], weights, tasks, args.max_completion_length, options)
        self.rewards = [term.reward for term in self.task_rewards.terms]
        self.reward_weights = [term.weight for term in self.task_rewards.terms]
        if interaction is not None:
            is_the_only_reward = needs_rewards and self.rewards == [environment_reward]
            interaction.must_pay = environment_reward in named or is_the_only_reward
        checks.check_whole_groups(args, list(filter(is_function, self.rewards)))

    def check_rows(self) -> None:
        checked = self.run.rows.checked
        checks.check_enough_rows(self.run.args, len(checked[0].usable), len(checked[0].problems))
        for rows in checked:
            check_signatures(
                list(filter(is_function, self.rewards)), reward_column_names(rows.column_names, self.run.interaction)
            )


def _check_flags(arguments: TrainerArguments, options: RolloutOptions, needs_rewards: bool) -> TurnOptions:
    """Refuse what is wrong with the flags of sampling, and return those of several turns."""
    args, given = arguments.args, arguments.given_rewards
    checks.refuse_rollout_func(arguments.trl_arguments)
    turns = checks.turn_options(args, options, arguments.keywords)
    count = len(args.reward_weights or [1.0]) if given is None else len(given)  # the defaults are counted later
    has_its_own = bool(arguments.keywords["environment_factory"] or turns.environment)
    checks.check_rollout_arguments(args, options, count, may_lack_rewards=has_its_own or not needs_rewards)
    return turns


def _named_rewards(arguments: TrainerArguments, run: RunSetup, rows: Examples) -> list[Any]:
    """Return the rewards that were given, or else the default ones, whose names are recorded."""
    if (given := arguments.given_rewards) is not None:
        return list(map(with_trl_signature, given))
    run.identity.settings["reward_funcs"] = names = _default_rewards(run, rows)
    return find_rewards(names, run.args.max_completion_length)


def _datasets(arguments: TrainerArguments, run: RunSetup) -> tuple[Any, Any]:
    """Return the rows to train and to validate on. An environment that is given none plays levels from seeds."""
    train, evaluation, args = arguments.train_dataset, arguments.eval_dataset, arguments.args
    if train is not None or not run.has_levels:
        return train, evaluation
    levels = DataOptions(DEFAULT_LEVELS)
    if evaluation is None and (args.eval_on_start or args.eval_strategy != "no"):
        evaluation = levels.examples(Split.to_score(None), needs_solution=False, needs_question=False)
    return levels.examples(Split(), needs_solution=False, needs_question=False), evaluation


def _default_rewards(run: RunSetup, rows: Examples) -> list[str]:
    """Name the rewards that fit the prompts. A resumed run keeps its own, but no file may choose code to run."""
    earlier = run.resumed_manifest.get("settings", {})
    names, template = earlier.get("reward_funcs"), run.identity.settings.get("question_template")
    if not (names and all(map(is_built_in, names)) and earlier.get("question_template") == template):
        names = [] if is_paid_by_environment(run.options, rows) else default_reward_names(rows, run.setup.encoder)
    if (weights := run.args.reward_weights) and len(weights) != len(names):
        raise UsageError(
            f"--reward_weights has {len(weights)} values, and the default rewards of these prompts are "
            f"{' '.join(names) or 'none'}. Name the rewards with --reward_funcs."
        )
    return names
