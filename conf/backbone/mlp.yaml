# Dense layers.
name: mlp
widths: [200, 200]
standardize: false  # by the mean and deviation of each channel in the training set
norm: null  # it has no BatchNorm to replace
