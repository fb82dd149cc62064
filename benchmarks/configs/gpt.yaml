# A small model of characters, of the size that nanoGPT trains on a CPU.
data: {source: npz, train: gpt.npz}
network:
  - {type: embedding, input_dim: 65, output_dim: 128}
  - {type: position, max_length: 64}
  - {type: transformer, num_layers: 4, heads: 4, causal: true}
  - layer_norm
  - {type: dense, units: 65}
loss: softmax_cross_entropy
optimizer: {type: adamw, learning_rate: 1e-3}
train: {epochs: 3, batch_size: 12, checkpoint_every: 0}
