# A layer of your own in one line: a gate with a learned sharpness, normalised over its features.
data: {source: mnist-sample}
network:
  - {type: dense, name: a, units: 64}
  - {type: dense, name: b, inputs: [data], units: 64}
  - type: formula
    name: gate
    inputs: [a, b]
    expression: a * sigmoid(sharpness * b) / sqrt(mean(a ** 2) + 1)
    weights: {sharpness: ones}  # gate.sharpness, with one number for each feature
  - {type: dense, units: auto}
loss: softmax_cross_entropy
optimizer: {type: adam, learning_rate: 0.003}
train: {epochs: 5, batch_size: 50}
