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
  n_components: 1024
