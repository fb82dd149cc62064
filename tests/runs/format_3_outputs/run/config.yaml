seed: 1
data: {source: table, train: ../train.csv, validation: 0.25, weight: trust, split_seed: 0, standardize_target: true,
  keep_missing: false, lowercase: false}
network:
- {type: dense, name: out, units: auto, use_bias: true}
- type: dense
  name: amount
  inputs: [data]
  units: auto
  use_bias: true
threshold: 0.5
outputs:
- layer: out
  loss: {type: softmax_cross_entropy, label_smoothing: 0.0}
  weight: 1.0
  target: flag
  threshold: f1
- layer: amount
  loss: {type: interval, share: 0.6}
  weight: 0.5
  target: cost
  threshold: 0.5
optimizer: {type: adam, learning_rate: 0.05, wd: 0.0, rescale_grad: 1.0, lazy_update: true, beta1: 0.9, beta2: 0.999, epsilon: 1.0e-08}
params: []
train: {epochs: 3, batch_size: 8, accumulation_steps: 1, shuffle: true, ignore_stale_grad: false, threads: 1, device: auto,
  max_updates: 5, tensorboard: false, precision: float32}
init: {type: xavier}
kvstore: {contexts: 1, update_on_kvstore: false}
