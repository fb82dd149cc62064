# Fine-tuning: a frozen trunk that learned on images of clothes, and a new head for digits.
data: {source: mnist-sample, validation: 0.1}
init_from:
  path: fashion_trunk.safetensors  # trained on Fashion-MNIST (Zalando Research, MIT) by the template fashion_trunk
  match: "conv*"                   # the other tensors are initialized as usual
network:
  - {type: conv2d, name: conv1, channels: 6, kernel: 5, padding: 2, activation: relu}
  - {type: max_pool2d, size: 2}
  - {type: conv2d, name: conv2, channels: 16, kernel: 5, activation: relu}
  - {type: max_pool2d, size: 2}
  - {type: dense, name: hidden, units: 120, activation: relu}
  - {type: dense, name: head, units: 10}
loss: softmax_cross_entropy
metrics: [accuracy]
optimizer: {type: adam, learning_rate: 0.003, lr_scheduler: cosine}
params:
  - {match: "conv*", grad_req: null, until_epoch: 4}  # frozen while the head learns; remove until_epoch to keep it frozen
  - {match: "conv*", lr_mult: 0.3, from_epoch: 5}     # then unfrozen, at a lower learning rate
train: {epochs: 8, batch_size: 64}
