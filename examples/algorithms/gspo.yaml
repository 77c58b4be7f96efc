# GSPO (Zheng et al., 2025)
model_name_or_path: Qwen/Qwen2-VL-2B-Instruct
dataset_name: leonardPKU/clevr_cogen_a_train
max_pixels: 401408
output_dir: outputs/gspo

beta: 0.0
loss_type: grpo
importance_sampling_level: sequence
epsilon: 0.0003
epsilon_high: 0.0004
steps_per_generation: 4 # the ratio leaves 1 only from the second update on a batch of rollouts
