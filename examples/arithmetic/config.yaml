# GRPO on a text model, small enough for a CPU. docs/recipes.md has the commands, which run from the project's root.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: outputs/arithmetic/data
output_dir: outputs/arithmetic/run

question_template: "{question}"
reward_funcs: [accuracy]
max_completion_length: 16

per_device_train_batch_size: 4
max_steps: 40
learning_rate: 1e-5
beta: 0
gradient_checkpointing: false
logging_steps: 1
save_strategy: "no"

eval_on_start: true
eval_strategy: steps
eval_steps: 20
per_device_eval_batch_size: 50
