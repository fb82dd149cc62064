# A small GPT on characters. After training: trainctl generate --prompt "ROMEO:"
data:
  source: tinyshakespeare
  tokens: char
  sequence_length: 64
  validation: 0.1  # the end of the text
network:
  - {type: embedding, name: characters, output_dim: 128}
  - {type: position, max_length: 64}
  - {type: transformer, name: gpt, num_layers: 4, heads: 4, causal: true}
  - layer_norm
  - {type: dense, name: next, units: auto}
loss: softmax_cross_entropy
metrics: [accuracy, perplexity]
optimizer:
  type: adamw
  learning_rate: 0.003
  beta2: 0.99
  wd: 0.1
  clip_global_norm: 1
  lr_scheduler: {type: cosine, warmup_updates: 100}
train: {epochs: 1, batch_size: 12}
