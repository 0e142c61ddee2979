description: A continuous MLP with affine pieces on CIFAR-10
model:
  class_path: ContinuousMLP
  width: 512
  depth: 2
  activation: relu
  w_std: 1.0
data:
  class_path: CIFAR10
  augment: reflect
  batch_size: 512
task:
  loss: {class_path: torch.nn.CrossEntropyLoss, label_smoothing: 0.1}
  optimizer: {class_path: torch.optim.AdamW, lr: 0.0014, weight_decay: 0.3, fused: true}
trainer:
  precision: auto
  max_epochs: 20
  check_val_every_n_epoch: 5
