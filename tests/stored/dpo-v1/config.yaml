format_version: 1
model_name: model
train_file: rows.jsonl
precision: fp32
lora_r: 2
lora_target_modules: [up_proj, q_proj]
max_steps: 6
learning_rate: 0.01
