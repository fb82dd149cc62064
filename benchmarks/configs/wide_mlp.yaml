data: {source: npz, train: wide_mlp.npz}
network:
  - {type: dense, units: 1024, activation: relu}
  - {type: dense, units: 1024, activation: relu}
  - {type: dense, units: 1024, activation: relu}
  - {type: dense, units: 10}
init: {type: uniform, scale: 0.03125}  # as PyTorch starts, so that the losses compare
loss: softmax_cross_entropy
optimizer: {type: adamw, learning_rate: 0.001}
train: {epochs: 3, batch_size: 512, checkpoint_every: 0}
