data: {source: npz, train: resnet.npz}
network:
  - {type: conv2d, channels: 32, kernel: 3, padding: 1, use_bias: false}
  - batch_norm
  - {type: activation, function: relu, name: stage1}
  - {type: conv2d, channels: 32, kernel: 3, padding: 1, use_bias: false}
  - batch_norm
  - {type: activation, function: relu}
  - {type: conv2d, channels: 32, kernel: 3, padding: 1, use_bias: false}
  - {type: batch_norm, name: residual1}
  - {type: add, inputs: [stage1, residual1]}
  - {type: activation, function: relu}
  - {type: conv2d, channels: 64, kernel: 3, padding: 1, stride: 2, use_bias: false}
  - batch_norm
  - {type: activation, function: relu, name: stage2}
  - {type: conv2d, channels: 64, kernel: 3, padding: 1, use_bias: false}
  - batch_norm
  - {type: activation, function: relu}
  - {type: conv2d, channels: 64, kernel: 3, padding: 1, use_bias: false}
  - {type: batch_norm, name: residual2}
  - {type: add, inputs: [stage2, residual2]}
  - {type: activation, function: relu}
  - {type: conv2d, channels: 128, kernel: 3, padding: 1, stride: 2, use_bias: false}
  - batch_norm
  - {type: activation, function: relu, name: stage3}
  - {type: conv2d, channels: 128, kernel: 3, padding: 1, use_bias: false}
  - batch_norm
  - {type: activation, function: relu}
  - {type: conv2d, channels: 128, kernel: 3, padding: 1, use_bias: false}
  - {type: batch_norm, name: residual3}
  - {type: add, inputs: [stage3, residual3]}
  - {type: activation, function: relu}
  - global_avg_pool
  - {type: dense, units: 10}
loss: softmax_cross_entropy
optimizer: {type: adamw, learning_rate: 0.001}
train: {epochs: 3, batch_size: 64, checkpoint_every: 0}
