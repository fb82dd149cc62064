# Large enough for each row to skip its own zeros, and the epoch ends in a single example.
data: {source: npz, train: data.npz, test: data.npz}
init_from: init.safetensors
network:
- {type: dense, name: fc1, units: 125, activation: relu}
- {type: dense, name: fc2, units: 127, activation: relu}
- {type: dense, name: fc3, units: 3}
loss: softmax_cross_entropy
optimizer: {type: sgd, learning_rate: 0.1, momentum: 0.9}
train: {epochs: 2, batch_size: 100, shuffle: false}
