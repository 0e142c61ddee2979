description: A functional after an operator layer classifies each CIFAR-10 image as a function
model:
  class_path: FunctionalAfterOperator
  width: 32
  modes: 8
  nodes: 8
  activation: relu
  degree: 0
data:
  class_path: CIFAR10
  augment: true
  batch_size: 128
task:
  loss: {class_path: torch.nn.CrossEntropyLoss, label_smoothing: 0.1}
  optimizer: {class_path: torch.optim.AdamW, lr: 0.005, weight_decay: 0.02, fused: true}
trainer:
  max_epochs: 8
