# Fine-tuning a pretrained text model, MiniLM, to classify questions. Needs the extra `pretrained`.
data:
  source: trec
  validation: 0.1
  buckets: auto  # batches questions of similar length together
network:
  - {type: pretrained, name: trunk, model: sentence-transformers/all-MiniLM-L6-v2}  # Apache-2.0, 91 MB
  - global_avg_pool
  - {type: dense, name: classes, units: auto}
loss: softmax_cross_entropy
metrics: [accuracy, macro_f1]
optimizer: {type: adamw, learning_rate: 0.001, lr_scheduler: {type: cosine, warmup_updates: 45}, clip_global_norm: 1}
params:
  - {match: "trunk.*", lr_mult: 0.1}  # a lower learning rate for the pretrained weights
train: {epochs: 3, batch_size: 16, accumulation_steps: 2}
