seed: 1
data: {source: table, train: ../train.tsv, test: ../test.tsv, folds: 3, split_seed: 0,
  target: ripe, standardize_target: true, keep_missing: false, lowercase: false}
network:
- {type: dense, name: out, units: auto, use_bias: true}
loss: {type: softmax_cross_entropy, label_smoothing: 0.0}
optimizer: {type: adam, learning_rate: 0.3, wd: 0.0, rescale_grad: 1.0, lazy_update: true, beta1: 0.9, beta2: 0.999, epsilon: 1.0e-08}
params: []
train:
  epochs: 8
  batch_size: 8
  accumulation_steps: 1
  shuffle: true
  ignore_stale_grad: false
  threads: 1
  max_updates: 7
  early_stopping: {metric: validation_loss, patience: 2}
  tensorboard: false
  precision: float32
init: {type: xavier}
kvstore: {contexts: 1, update_on_kvstore: false}
