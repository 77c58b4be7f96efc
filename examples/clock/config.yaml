# A new task, with no edit inside the package. docs/rewards.md has the commands, which run from the project's root.
model_name_or_path: Qwen/Qwen2-VL-2B-Instruct
dataset_name: outputs/clock/data
output_dir: outputs/clock/run

question_template: examples/clock/template.txt
reward_funcs: [examples/clock/reward.py:clock_reward, format, length]
reward_weights: [1.0, 0.2, 0.2]

max_completion_length: 256
per_device_train_batch_size: 2
eval_strategy: steps
eval_steps: 50
