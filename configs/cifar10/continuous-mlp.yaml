description: A continuous MLP with affine pieces on CIFAR-10
model:
  class_path: ContinuousMLP
  width: 512
  depth: 2
  activation: relu
  w_std: 1.0
data:
  class_path: CIFAR10
  augment: true
  batch_size: 256
task:
  loss: {class_path: torch.nn.CrossEntropyLoss, label_smoothing: 0.1}
  optimizer: {class_path: torch.optim.AdamW, lr: 0.001, weight_decay: 0.1}
trainer:
  max_epochs: 20
