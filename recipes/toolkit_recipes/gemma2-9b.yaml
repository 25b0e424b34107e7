format_version: 1
name: gemma2-9b
summary: Pretrain Gemma2-9B with tensor, sequence, data and pipeline parallelism.
extends: megatron:pretrain

values:
  family: gemma2
  swiglu: false
  gelu_tanh: true
  add_rmsnorm_offset: true
  post_norm: true
  input_embeds_norm: true
  num_layers: 42
  hidden_size: 3584
  ffn_hidden_size: 14336
  num_attention_heads: 16
  num_query_groups: 8
  kv_channels: 256
  vocab_size: 256000
  max_position_embeddings: 8192
  interleave_sliding_window: 4096
  query_pre_attn_scalar: 256
  attn_logit_softcapping: 50.0
  output_logit_softcapping: 30.0
  norm_epsilon: 1.0e-6
  init_method_std: 0.01

  device: cuda
  precision: bf16
  nproc: 8
  tensor_model_parallel_size: 8
  pipeline_model_parallel_size: 1
  sequence_parallel: true

  seq_length: 8192
  micro_batch_size: 1
  global_batch_size: 64
  split: 100,0,0
  seed: 1234

  max_steps: 2000
  learning_rate: 1.25e-6
  min_lr: 1.25e-7
  lr_decay_style: cosine
  lr_warmup_fraction: 0.01
  weight_decay: 0.1
  adam_beta1: 0.9
  adam_beta2: 0.95
  clip_grad: 1.0

  logging_steps: 1
  save_steps: 2000
  eval_steps: 1000
  eval_iters: 0

profiles:
  # The same code at a size that two CPU cores finish in a few minutes.
  local:
    num_layers: 4
    hidden_size: 128
    ffn_hidden_size: 512
    num_attention_heads: 4
    num_query_groups: 2
    kv_channels: 32
    vocab_size: 2048
    interleave_sliding_window: 64
    query_pre_attn_scalar: 32
    # At 0.02 the blocks' normalised outputs drown so narrow an embedding. Training then stalls,
    # and turns chaotic enough for rounding to tell one parallel layout from another.
    init_method_std: 0.05

    device: cpu
    precision: auto
    nproc: 2
    tensor_model_parallel_size: 2

    data_path: builtin:python-reference
    train_tokenizer: true
    seq_length: 128
    micro_batch_size: 16
    global_batch_size: 16
    split: 95,5,0

    max_steps: 200
    learning_rate: 2.0e-3
    min_lr: 2.0e-4
    lr_warmup_fraction: 0.1

    save_steps: 100
    eval_steps: 50
    eval_iters: 8
