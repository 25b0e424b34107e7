format_version: 1
name: pretrain
summary: Go on pretraining the Llama, Mistral, Qwen or Gemma that --load names, or start a new one.

values:
  # With no --load: a Llama of 1.2B parameters, which Megatron's flags reshape.
  family: auto
  swiglu: true
  gelu_tanh: false
  add_rmsnorm_offset: false
  post_norm: false
  input_embeds_norm: false
  num_layers: 22
  hidden_size: 2048
  ffn_hidden_size: 5632
  num_attention_heads: 16
  num_query_groups: 16
  kv_channels: 128
  vocab_size: 32000
  max_position_embeddings: 4096
  norm_epsilon: 1.0e-5
  init_method_std: 0.02

  device: cuda
  precision: bf16
  nproc: 8
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1
  sequence_parallel: true

  seq_length: 4096
  micro_batch_size: 1
  global_batch_size: 64
  split: 99,1,0
  seed: 1234

  # Rates for a model that has been trained. One from random weights wants about 3e-4.
  max_steps: 2000
  learning_rate: 2.0e-5
  min_lr: 2.0e-6
  lr_decay_style: cosine
  lr_warmup_fraction: 0.01
  weight_decay: 0.1
  adam_beta1: 0.9
  adam_beta2: 0.95
  clip_grad: 1.0

  logging_steps: 1
  save_steps: 500
  eval_steps: 250
  eval_iters: 4

profiles:
  # A few minutes on two CPU cores, for a --load of some 100M parameters. With none, a toy Llama.
  local:
    num_layers: 4
    hidden_size: 128
    ffn_hidden_size: 384
    num_attention_heads: 4
    num_query_groups: 2
    kv_channels: 32
    vocab_size: 2048

    device: cpu
    precision: auto
    nproc: 2

    data_path: builtin:python-reference
    train_tokenizer: true
    seq_length: 256
    micro_batch_size: 2
    global_batch_size: 4
    split: 95,5,0

    max_steps: 20
    learning_rate: 1.0e-4
    min_lr: 1.0e-5
    lr_warmup_fraction: 0.1

    save_steps: 0
    eval_steps: 10
    eval_iters: 2
