description: CIFAR-10's pixels as points, a light run on 10,000 of the training images
model:
  class_path: PCCN
  points: [192, 48, 12]
  k: 9
  pooled_levels: 2
  norm: plain-layer
  pooling: mean
data:
  class_path: CIFAR10
  max_train_samples: 10000
  batch_size: 32
task:
  loss: {class_path: torch.nn.CrossEntropyLoss, label_smoothing: 0.1}
  optimizer: {class_path: zoo.tasks.Muon, lr: 0.004, weight_decay: 0.1}
trainer:
  max_epochs: 5
twin:
  n_components: 1024
