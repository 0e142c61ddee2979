description: The depth-3 flatten CNTK of Arora et al. on the first 2,000 images, twin only
predictors: [ntk, nngp]
model:
  class_path: ConvNet
  depth: 2  # they count the readout as a third layer
  readout: flatten
  bias: false
  parameterization: ntk
data:
  class_path: CIFAR10
  val_fraction: 0
  max_train_samples: 2000
  batch_size: 512
twin:
  exact: true
  ridge: 0
  fit_intercept: false
