description: The operator network on your own .pt, .npz, .mat or .h5 file (--data.path)
model:
  class_path: OperatorNetwork
  width: 24
  depth: 4
  w_std: 0.5
data:
  class_path: FunctionPairs
  batch_size: 32
task:
  class_path: OperatorRegression
  optimizer: {class_path: torch.optim.AdamW, lr: 0.02, weight_decay: 0.1, betas: [0.9, 0.95], fused: true}
trainer:
  max_epochs: 50
twin:
  max_train_samples: 1000
  max_test_samples: 1000
  network:  # its twin costs as little on a fine grid as on a coarse one
    model.class_path: BasisAfterFunctional
    model.smoothness: 1
    task.optimizer.lr: 0.01
