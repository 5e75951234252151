# The CIFAR network of the FedDyn paper.
name: lenet
standardize: true  # standardise images by the mean and deviation of each channel in the training set
norm: null  # the normalisation layers; this network has no BatchNorm to replace
