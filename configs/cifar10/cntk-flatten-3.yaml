description: The depth-3 flatten CNTK of Arora et al., who give 64.5%, twin only
predictors: [ntk]
model:
  class_path: ConvNet
  depth: 2  # they count the readout too
  readout: flatten
  bias: false
  parameterization: ntk
data:
  class_path: CIFAR10
  val_fraction: 0
  uncapped_statistics: true
  batch_size: 512
twin:
  exact: true
  ridge: 0
  fit_intercept: false
