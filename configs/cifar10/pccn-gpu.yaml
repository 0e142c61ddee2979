description: All of CIFAR-10 with pixels as points, for a GPU (not yet run)
model:
  class_path: PCCN
  width: 64
  points: [1024, 256, 64, 16]
  blocks: [1, 1, 1, 1]
  k: 9
  kernel_width: 16
  norm: plain-layer
  pooling: mean
data:
  class_path: CIFAR10
  augment: true
  num_workers: 8
task:
  loss: {class_path: torch.nn.CrossEntropyLoss, label_smoothing: 0.1}
  optimizer: {class_path: zoo.tasks.Muon, lr: 0.002, weight_decay: 0.1}
trainer:
  accelerator: gpu
  max_epochs: 100
