seed: 0
data:
  source: table
  train: frames/train.parquet
  folds: 2
  split_seed: 0
  target: kind
  text_columns: [note]
  dates: [day]
  standardize_target: true
  keep_missing: true
  lowercase: false
network:
- type: quantile_bins
  name: bins
  bins: 3
  min_count: 4
  flagged: []
- type: embedding
  inputs: [note.pair]
  output_dim: 2
  sparse_grad: false
- {type: global_avg_pool, name: words}
- type: concat
  inputs: [bins, words]
- {type: dropout, rate: 0.1}
- {type: dense, units: auto, use_bias: true}
loss: {type: softmax_cross_entropy, label_smoothing: 0.0}
optimizer: {type: adam, learning_rate: 0.05, wd: 0.0, rescale_grad: 1.0, lazy_update: true, beta1: 0.9, beta2: 0.999, epsilon: 1.0e-08}
params: []
train: {epochs: 3, batch_size: 8, accumulation_steps: 1, shuffle: true, ignore_stale_grad: false, threads: 1, max_updates: 4,
  tensorboard: false}
init: {type: xavier}
kvstore: {contexts: 1, update_on_kvstore: false}
