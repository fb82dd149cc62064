# Two outputs from one network: a penguin's species and its mass. A row that lacks one still teaches the other.
data: {source: penguins, validation: 0.2}
network:
  - {type: dense, name: trunk, units: 32, activation: relu}
  - {type: dense, name: kind, units: auto}
  - {type: dense, name: mass, inputs: [trunk], units: auto}
outputs:
  - {layer: kind, target: species, loss: softmax_cross_entropy}
  - {layer: mass, target: body_mass_g, loss: huber, weight: 0.5, metrics: [rmse]}
optimizer: {type: adam, learning_rate: 0.01}
train: {epochs: 30, batch_size: 32}
