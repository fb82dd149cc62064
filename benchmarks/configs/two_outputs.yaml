data: {source: npz, train: two_outputs.npz}
network:
  - {type: dense, units: 128, activation: relu}
  - {type: dense, units: 128, activation: relu}
  - {type: dense, name: trunk, units: 128, activation: relu}
  - {type: dense, name: kind_of, units: auto}
  - {type: dense, name: amount_of, inputs: [trunk], units: auto}
outputs:
  - {layer: kind_of, target: kind, loss: softmax_cross_entropy}
  - {layer: amount_of, target: amount, loss: huber, weight: 0.5}
optimizer: {type: adam, learning_rate: 0.001}
train: {epochs: 3, batch_size: 256}
