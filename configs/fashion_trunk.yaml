# A small convolutional network on images of clothes: the trunk that mnist_finetune starts from.
data: {source: fashion-mnist, validation: 0.05}
network:
  - {type: conv2d, name: conv1, channels: 6, kernel: 5, padding: 2, activation: relu}
  - {type: max_pool2d, size: 2}
  - {type: conv2d, name: conv2, channels: 16, kernel: 5, activation: relu}
  - {type: max_pool2d, size: 2}
  - {type: dense, name: clothes, units: auto}
loss: softmax_cross_entropy
metrics: [accuracy]
optimizer: {type: adam, learning_rate: 0.003, lr_scheduler: cosine}
train: {epochs: 4, batch_size: 64}
