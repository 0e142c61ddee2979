description: A wider and deeper network on ModelNet40, for a GPU (not yet run)
model:
  class_path: PCCN
  width: 64
  points: [512, 128, 32]
  blocks: [1, 1, 1]
  k: 20
  kernel_width: 16
  pooled_levels: 3
  norm: plain-layer
  pooling: mean
data:
  class_path: ModelNet
  classes: 40
  resample: true
  stretch: 0.2
  mirror: xy
  num_workers: 8
task:
  loss: {class_path: torch.nn.CrossEntropyLoss, label_smoothing: 0.1}
  optimizer: {class_path: zoo.tasks.Muon, lr: 0.002, weight_decay: 0.1}
trainer:
  accelerator: gpu
  max_epochs: 200
