# Fine-tuning a pretrained image model, ResNet-18, on a thousand images of clothes. Needs the extra `pretrained`.
data:
  source: fashion-mnist
  limit: 2000      # a pretrained model helps most when there are few images
  validation: 0.5
  test_limit: 2000
  shape: [64, 64]  # stretched from 28 × 28. The model's own 224 × 224 takes twelve times as long
network:
  - {type: pretrained, name: trunk, model: microsoft/resnet-18}  # Apache-2.0, 47 MB
  - global_avg_pool
  - {type: dense, name: clothes, units: auto}
loss: softmax_cross_entropy
metrics: [accuracy]
optimizer: {type: adamw, learning_rate: 0.001, lr_scheduler: {type: cosine, warmup_updates: 15}, clip_global_norm: 1}
params:
  - {match: "trunk.*", lr_mult: 0.3}  # a lower learning rate for the pretrained weights
train: {epochs: 5, batch_size: 32}
