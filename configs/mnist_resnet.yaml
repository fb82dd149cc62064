# Fine-tuning a published picture model, ResNet-18, on few digits. Needs the extra `pretrained`.
data:
  source: mnist-sample
  limit: 500
  shape: [64, 64]  # stretched to this, in place of the model's own 224 x 224
network:
  - {type: pretrained, name: trunk, model: microsoft/resnet-18}  # Apache-2.0, 47 MB
  - global_avg_pool
  - {type: dense, name: head, units: auto}
loss: softmax_cross_entropy
metrics: [accuracy]
optimizer: {type: adamw, learning_rate: 0.001, lr_scheduler: {type: cosine, warmup_updates: 10}}
params:
  - {match: "trunk.*", lr_mult: 0.3}
train: {epochs: 6, batch_size: 25}
