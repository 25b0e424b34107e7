format_version: 1
name: lora-kto
summary: "Tune a language model on answers that are rated as good or bad, with KTO."
extends: sft:qwen-lora-sft

values:
  train_file: data/train_kto.jsonl
  dev_file: data/dev_kto.jsonl
  max_prompt_length: 3072
  max_completion_length: 1024

  lora_dropout: 0.0  # The reference has none, so dropout would be noise in every reward.
  router_aux_loss_coef: 0.0
  learning_rate: 5.0e-6
  lr_warmup_fraction: 0.1

profiles:
  local:
    train_file: builtin:log-triage-pairs
    global_batch_size: 4
    max_steps: 20
    learning_rate: 2.0e-4
    save_steps: 10
    eval_steps: 10
