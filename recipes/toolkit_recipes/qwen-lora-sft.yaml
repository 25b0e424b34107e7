format_version: 1
name: qwen-lora-sft
summary: Fine-tune Qwen3.5-2B, or another Hugging Face causal language model, with LoRA.

values:
  model_name: Qwen/Qwen3.5-2B
  attn_implementation: sdpa
  gradient_checkpointing: true  # The plan turns it off where memory has room.
  lora_r: 16
  lora_alpha: 32
  lora_dropout: 0.05

  train_file: data/train_sft.jsonl
  dev_file: data/dev_sft.jsonl
  max_length: 4096
  max_prompt_length: 3584
  max_completion_length: 512

  device: cuda
  precision: bf16
  gpu_count: 2
  nproc: 2

  # Accumulation follows: 8 on two GPUs, and 16 on one.
  micro_batch_size: 1
  global_batch_size: 16
  per_device_eval_batch_size: 1
  num_train_epochs: 1.0
  seed: 42

  optim: paged_adamw_8bit
  learning_rate: 1.0e-5
  lr_decay_style: linear
  lr_warmup_fraction: 0.03
  weight_decay: 0.0

  logging_steps: 5
  save_steps: 50
  eval_steps: 50

profiles:
  # The same code at a size that two CPU cores finish in a few minutes.
  local:
    model_name: HuggingFaceTB/SmolLM2-135M-Instruct
    gradient_checkpointing: false

    train_file: builtin:log-triage
    dev_file: null
    max_dev_rows: 12

    device: cpu
    precision: auto
    gpu_count: null
    nproc: 1

    global_batch_size: 2
    num_train_epochs: null
    max_steps: 30
    learning_rate: 1.0e-3
    lr_warmup_fraction: 0.1

    logging_steps: 1
    save_steps: 15
    eval_steps: 15
