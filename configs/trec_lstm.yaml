# Question classification with a bidirectional LSTM, accumulating across length buckets.
data:
  source: trec
  lowercase: true
  validation: 0.1
  buckets: auto  # batches questions of similar length together
network:
  - {type: embedding, name: words, output_dim: 128}
  - {type: dropout, rate: 0.3}
  - {type: lstm, hidden_size: 64, bidirectional: true}
  - global_max_pool
  - {type: dropout, rate: 0.5}
  - {type: dense, name: classes, units: auto}
loss: softmax_cross_entropy
metrics: [accuracy, macro_f1]
optimizer: {type: adam, learning_rate: 0.003, lr_scheduler: cosine, clip_global_norm: 5}
train: {epochs: 8, batch_size: 25, accumulation_steps: 2}
