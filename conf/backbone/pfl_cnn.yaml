# The network of pfl-research's CIFAR-10 benchmark.
name: pfl_cnn
standardize: false  # by the mean and deviation of each channel in the training set
norm: null  # it has no BatchNorm to replace
