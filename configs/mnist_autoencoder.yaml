# An autoencoder: it squeezes each digit into 32 numbers, and learns to draw it again. No labels are used.
# `trainctl predict --split test --layer code` gives those numbers.
data: {source: mnist-sample, validation: 0.1}
network:
  - {type: dense, units: 128, activation: relu}
  - {type: dense, name: code, units: 32}
  - {type: dense, units: 128, activation: relu}
  - {type: dense, name: pixels, units: auto}
outputs:
  - {layer: pixels, target: data, loss: mse, metrics: [rmse]}
optimizer: {type: adam, learning_rate: 0.002}
train: {epochs: 40, batch_size: 50}
