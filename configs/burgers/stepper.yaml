description: The operator network steps Burgers' equation forward, and is rolled out for 16 frames
model:
  class_path: OperatorNetwork
  width: 16
  depth: 2
  basis: fourier
  modes: 16
  mixing: convolution
  coordinates: none
  w_std: 0.5
data:
  class_path: BurgersSteps
  batch_size: 32
  rollout: 4
  window_stride: 4
task:
  class_path: OperatorRegression
  optimizer: {class_path: torch.optim.AdamW, lr: 0.02, weight_decay: 0.01, fused: true}
trainer:
  max_epochs: 20
twin:
  n_components: 512
