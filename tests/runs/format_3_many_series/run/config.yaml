seed: 1
data:
  source: table
  train: ../train.csv
  validation: 0.1
  split_seed: 0
  target: sold
  standardize_target: true
  keep_missing: false
  order_by: day
  forecast: {horizon: 2, step: time, series: shop, known: offer}
  lowercase: false
network:
- type: dense
  name: out
  inputs: [data]
  units: auto
  use_bias: true
- type: formula
  inputs: [smoothed, spread, out]
  expression: smoothed + spread * out
  weights: {}
loss: {type: mae}
threshold: 0.5
outputs: []
optimizer: {type: adam, learning_rate: 0.05, wd: 0.0, rescale_grad: 1.0, lazy_update: true, beta1: 0.9, beta2: 0.999, epsilon: 1.0e-08}
params: []
train: {epochs: 3, batch_size: 400, accumulation_steps: 1, shuffle: true, ignore_stale_grad: false, threads: 1, device: auto,
  max_updates: 5, tensorboard: false, precision: float32}
init: {type: xavier}
kvstore: {contexts: 1, update_on_kvstore: false}
