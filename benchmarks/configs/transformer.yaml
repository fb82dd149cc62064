data: {source: npz}
network:
  - {type: transformer, num_layers: 2, heads: 4, causal: true, dropout: 0.1}
  - global_avg_pool
  - {type: dense, units: 4}
loss: softmax_cross_entropy
optimizer: adam
train: {epochs: 1, batch_size: 1, checkpoint_every: 0}
