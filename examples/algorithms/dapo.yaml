# DAPO (Yu et al., 2025)
model_name_or_path: Qwen/Qwen2-VL-2B-Instruct
dataset_name: leonardPKU/clevr_cogen_a_train
max_pixels: 401408
output_dir: outputs/dapo

beta: 0.0
loss_type: dapo # a mean over tokens
epsilon: 0.2
epsilon_high: 0.28 # clip-higher
steps_per_generation: 4 # the clip acts only from the second update on a batch of rollouts
dynamic_sampling: true
mask_truncated_completions: true # overlong filtering
reward_funcs: [accuracy, format, length] # the last is the soft overlong punishment
