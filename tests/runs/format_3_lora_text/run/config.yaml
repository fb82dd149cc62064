seed: 1
data: {source: lines, train: ../lines.txt, validation: 0.25, split_seed: 0, standardize_target: true, keep_missing: false,
  lowercase: false}
network:
- type: pretrained
  name: trunk
  model: ../model
  head: false
  ignore_fields: []
- {type: global_avg_pool}
- {type: dense, name: out, units: auto, use_bias: true}
loss: {type: softmax_cross_entropy, label_smoothing: 0.0}
optimizer: {type: adam, learning_rate: 0.05, wd: 0.0, rescale_grad: 1.0, lazy_update: true, beta1: 0.9, beta2: 0.999, epsilon: 1.0e-08}
params:
- {match: trunk.*, grad_req: 'null'}
- match: '*.in_proj_weight'
  lora: {rank: 1}
train: {epochs: 3, batch_size: 8, accumulation_steps: 1, shuffle: true, ignore_stale_grad: false, threads: 1, max_updates: 5,
  tensorboard: false, precision: float32}
init: {type: xavier}
kvstore: {contexts: 1, update_on_kvstore: false}
