format_version: 1
name: llama3-8b
summary: Pretrain Llama 3.1 8B, at up to 131,072 tokens with context parallelism.
extends: megatron:pretrain

values:
  family: llama
  num_layers: 32
  hidden_size: 4096
  ffn_hidden_size: 14336
  num_attention_heads: 32
  num_query_groups: 8
  kv_channels: 128
  vocab_size: 128256
  untie_embeddings_and_output_weights: true
  max_position_embeddings: 131072
  rotary_base: 500000.0
  rope_scaling_type: llama3
  rope_scaling_factor: 8.0
  original_max_position_embeddings: 8192

  seq_length: 8192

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
