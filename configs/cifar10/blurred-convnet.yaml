description: Two blurred convolutions on whitened patches of CIFAR-10, beside both of their kernels
model:
  class_path: BlurredConvNet
  activation: gaussian
data:
  class_path: CIFAR10
  augment: reflect
  val_fraction: 0.02
  batch_size: 64
task:
  loss: {class_path: torch.nn.CrossEntropyLoss, label_smoothing: 0.1}
  optimizer:
    class_path: torch.optim.Muon
    lr: 0.09
    weight_decay: 0.003
    momentum: 0.9
    adjust_lr_fn: match_rms_adamw
  warmup: 0.02
trainer:
  precision: auto
  max_epochs: 25
  check_val_every_n_epoch: 5
twin:
  n_components: 9216  # 1,024 landmarks in each of the 9 cells
