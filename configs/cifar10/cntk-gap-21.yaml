description: The depth-21 pooled CNTK of Arora et al., who give 77.1%, twin only
predictors: [ntk]
model:
  class_path: ConvNet
  depth: 20  # they count the readout too
  readout: gap
  bias: false
  parameterization: ntk
  train_ends: false
data:
  class_path: CIFAR10
  val_fraction: 0
  uncapped_statistics: true
  batch_size: 512
twin:
  exact: true
  ridge: 0
  fit_intercept: false
