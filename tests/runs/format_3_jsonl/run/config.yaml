seed: 1
data:
  source: table
  train: ../train.jsonl
  validation: 0.25
  split_seed: 0
  label_separator: '|'
  target: genres
  ignore: [extra]
  categorical: [rating]
  standardize_target: true
  keep_missing: false
  lowercase: false
network:
- {type: dense, name: out, units: auto, use_bias: true}
loss: {type: sigmoid_cross_entropy}
optimizer: {type: adam, learning_rate: 0.05, wd: 0.0, rescale_grad: 1.0, lazy_update: true, beta1: 0.9, beta2: 0.999, epsilon: 1.0e-08}
params: []
train: {epochs: 3, batch_size: 8, accumulation_steps: 1, shuffle: true, ignore_stale_grad: false, threads: 1, max_updates: 5,
  tensorboard: false, precision: float32}
init: {type: xavier}
kvstore: {contexts: 1, update_on_kvstore: false}
