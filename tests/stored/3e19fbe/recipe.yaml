version: 1
description: A user's own recipe
model: {class_path: MLP, width: 4, depth: 1}
data: {class_path: Table, path: data/prices.csv}
task:
  optimizer: {class_path: torch.optim.SGD, init_args: {lr: 0.01}}
trainer: {max_epochs: 1}
twin: {max_train_samples: 10, network: {trainer.max_epochs: 2}}
