# The CIFAR network of the FedDyn paper.
name: lenet
standardize: true  # by the mean and deviation of each channel in the training set
norm: null  # it has no BatchNorm to replace
