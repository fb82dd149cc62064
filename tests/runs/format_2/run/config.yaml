seed: 1
data:
  source: table
  train: frames/train.parquet
  validation: 0.25
  split_seed: 0
  label_separator: '|'
  target: fruit
  text_columns: [note]
  units: {weight: ounces}
  standardize_target: true
  lowercase: false
network:
- type: embedding
  inputs: [note]
  output_dim: 3
  sparse_grad: false
- {type: global_avg_pool, name: words}
- type: concat
  inputs: [words, data]
- {type: dropout, rate: 0.1}
- {type: dense, units: auto, use_bias: true}
loss: {type: sigmoid_cross_entropy}
metrics:
- {type: accuracy}
- {type: f1}
optimizer: {type: adam, learning_rate: 0.05, wd: 0.0, rescale_grad: 1.0, lazy_update: true, beta1: 0.9, beta2: 0.999, epsilon: 1.0e-08}
params: []
train: {epochs: 3, batch_size: 8, accumulation_steps: 1, shuffle: true, ignore_stale_grad: false, threads: 1, max_updates: 6,
  tensorboard: false}
init: {type: xavier}
kvstore: {contexts: 1, update_on_kvstore: false}
