# Dr. GRPO (Liu et al., 2025)
model_name_or_path: Qwen/Qwen2-VL-2B-Instruct
dataset_name: leonardPKU/clevr_cogen_a_train
max_pixels: 401408
output_dir: outputs/dr_grpo

beta: 0.0
loss_type: dr_grpo # divides by a constant, and not by each completion's length
scale_rewards: none # nor by the group's standard deviation
