# The network of pfl-research's CIFAR-10 benchmark.
name: pfl_cnn
standardize: false  # standardise images by the mean and deviation of each channel in the training set
norm: null  # the normalisation layers; this network has no BatchNorm to replace
