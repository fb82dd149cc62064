data: {source: npz, train: minilm.npz, buckets: auto}
network:
  - {type: pretrained, model: sentence-transformers/all-MiniLM-L6-v2}
  - global_avg_pool
  - {type: dense, units: 4}
loss: softmax_cross_entropy
optimizer: {type: adamw, learning_rate: 5e-5}
train: {epochs: 3, batch_size: 32, checkpoint_every: 0}
