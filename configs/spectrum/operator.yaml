description: An operator layer and a pointwise decoder learn the power spectral density
model:
  class_path: OperatorNetwork
  width: 8
  depth: 0
  modes: 32
  out_modes: 48
  degree: 3
  smoothness: 1
  w_std: 0.5
data:
  class_path: GeneratedOperator
  operator: spectrum
  batch_size: 32
task:
  class_path: OperatorRegression
  optimizer: {class_path: torch.optim.AdamW, lr: 0.03, weight_decay: 0.1, fused: true}
trainer:
  max_epochs: 150
twin:
  n_components: 1024
