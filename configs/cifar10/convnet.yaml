description: A ConvNet with global average pooling on CIFAR-10, beside its pooled CNTK
model:
  class_path: ConvNet
  width: 32
  depth: 5
  readout: gap
data:
  class_path: CIFAR10
  batch_size: 64
task:
  optimizer: {class_path: torch.optim.AdamW, lr: 0.005, weight_decay: 0.05}
trainer:
  max_epochs: 6
twin:
  n_components: 1024  # ten minutes of a core; twice the rank takes about three times as long
