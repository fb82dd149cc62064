seed: 1
data:
  source: table
  train: ../train.csv
  validation: 0.25
  test: ../test.csv
  split_seed: 0
  target: kind
  ignore: [row]
  categorical: [doors]
  text_columns: [note]
  id_columns: [shop]
  dates: [seen, built]
  time_zone: Europe/Oslo
  units: {Power: bhp}
  standardize_target: true
  keep_missing: false
  lowercase: false
network:
- type: embedding
  name: words0
  inputs: [note]
  output_dim: 2
  sparse_grad: false
- type: embedding
  name: words1
  inputs: [note.suffix2]
  output_dim: 2
  sparse_grad: false
- type: embedding
  name: words2
  inputs: [note.shape]
  output_dim: 2
  sparse_grad: false
- type: add
  inputs: [words0, words1, words2]
- {type: global_avg_pool, name: words}
- type: embedding
  name: shops
  inputs: [shop]
  output_dim: 2
  sparse_grad: false
- type: concat
  inputs: [data, words, shops]
- {type: dense, name: out, units: auto, use_bias: true}
loss: {type: softmax_cross_entropy, label_smoothing: 0.0}
optimizer: {type: adam, learning_rate: 0.05, wd: 0.0, rescale_grad: 1.0, lazy_update: true, beta1: 0.9, beta2: 0.999, epsilon: 1.0e-08}
params: []
train: {epochs: 3, batch_size: 8, accumulation_steps: 1, shuffle: true, ignore_stale_grad: false, threads: 1, max_updates: 5,
  tensorboard: false, precision: float32}
init: {type: xavier}
kvstore: {contexts: 1, update_on_kvstore: false}
