description: The operator network on a boundary value problem whose shape and mesh vary by sample
model:
  class_path: OperatorNetwork
  width: 24
  depth: 3
  modes: 8
  w_std: 0.5
data:
  class_path: GeneratedMeshes
  batch_size: 32
task:
  class_path: OperatorRegression
  optimizer: {class_path: torch.optim.AdamW, lr: 0.02, weight_decay: 0.05, betas: [0.9, 0.95], fused: true}
trainer:
  max_epochs: 40
twin:
  n_components: 1024
