format_version: 1
name: bit-transformer
summary: Pretrain a reversible transformer on bits, with telemetry that detects collapse.

values:
  num_layers: 24
  d_model: 1536
  num_heads: 24
  dim_feedforward: 6144
  seq_length: 2048

  device: cuda
  precision: bf16
  nproc: 4
  micro_batch_size: 4
  global_batch_size: 512  # 32 micro-batches on each worker.

  data_path: hf:Salesforce/wikitext:wikitext-103-raw-v1
  eval_bytes: 2000000

  # The launcher names no schedule. These are usual for the size: about two passes over the data.
  max_steps: 10000
  learning_rate: 3.0e-4
  min_lr: 3.0e-5
  lr_warmup_fraction: 0.02
  weight_decay: 0.1
  adam_beta2: 0.95

  save_steps: 1000
  eval_steps: 250
  telemetry_steps: 20
  gate: warn
  gate_burn_in: 200

profiles:
  # The same code at a size that two CPU cores finish in a few minutes.
  local:
    num_layers: 3
    d_model: 64
    num_heads: 2
    dim_feedforward: 256
    seq_length: 288

    device: cpu
    precision: auto
    nproc: 2
    micro_batch_size: 8
    global_batch_size: 16

    data_path: builtin:python-reference
    eval_bytes: 65536

    max_steps: 1000
    learning_rate: 4.0e-3
    min_lr: 1.0e-4
    lr_warmup_fraction: 0.05
    weight_decay: 0.01

    logging_steps: 10
    save_steps: 500
    telemetry_steps: 50
