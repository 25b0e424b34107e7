format_version: 1
name: qwen3-8b
summary: Pretrain Qwen3-8B with tensor, context, data and pipeline parallelism.
extends: megatron:pretrain

values:
  family: qwen3
  qk_layernorm: true
  num_layers: 36
  hidden_size: 4096
  ffn_hidden_size: 12288
  num_attention_heads: 32
  num_query_groups: 8
  kv_channels: 128
  vocab_size: 151936
  untie_embeddings_and_output_weights: true
  max_position_embeddings: 32768
  norm_epsilon: 1.0e-6
  rotary_base: 1000000.0

  seq_length: 4096

profiles:
  # The same code at a size that two CPU cores finish in a few minutes.
  local:
    tensor_model_parallel_size: 2
    seq_length: 128
    micro_batch_size: 16
    global_batch_size: 16

    max_steps: 200
    learning_rate: 2.0e-3
    min_lr: 2.0e-4

    save_steps: 100
    eval_steps: 50
    eval_iters: 8
