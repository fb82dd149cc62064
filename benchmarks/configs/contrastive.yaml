data: {source: npz, train: contrastive.npz, buckets: auto}
network:
  - {type: pretrained, name: trunk, model: sentence-transformers/all-MiniLM-L6-v2}
  - {type: global_avg_pool, name: question}
  - {type: pretrained, name: twin, model: sentence-transformers/all-MiniLM-L6-v2, inputs: [answers], share: trunk}
  - {type: global_avg_pool, name: answer}
loss: {type: contrastive, layers: [question, answer]}
optimizer: {type: adamw, learning_rate: 5e-5}
train: {epochs: 3, batch_size: 32, accumulation_steps: 2, checkpoint_every: 0}
