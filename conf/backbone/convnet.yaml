# The CIFAR network of the clustered sampling paper.
name: convnet
standardize: true  # by the mean and deviation of each channel in the training set
norm: null  # it has no BatchNorm to replace
