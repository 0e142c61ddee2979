description: Two blurred convolutions on whitened patches of CIFAR-10, beside both of their kernels
model:
  class_path: BlurredConvNet
  activation: gaussian
data:
  class_path: CIFAR10
  augment: true
  batch_size: 128
task:
  loss: {class_path: torch.nn.CrossEntropyLoss, label_smoothing: 0.1}
  optimizer:
    class_path: torch.optim.Muon
    lr: 0.1
    weight_decay: 0.001
    momentum: 0.9
    adjust_lr_fn: match_rms_adamw
trainer:
  precision: auto
  max_epochs: 30
