# Dense layers.
name: mlp
widths: [200, 200]  # the width of each layer
standardize: false  # standardise images by the mean and deviation of each channel in the training set
norm: null  # the normalisation layers; this network has no BatchNorm to replace
