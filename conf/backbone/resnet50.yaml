# torchvision's ResNet-50. Up to 64 px the stem is a 3x3 convolution without max-pooling.
name: resnet50
standardize: false  # standardise images by the mean and deviation of each channel in the training set
init: null  # the first kernels: null is torchvision's Kaiming-normal start, and conv_default is that of nn.Conv2d
norm: null  # the normalisation: null is batch; group replaces BatchNorm, and group_ws also standardises the convolutions
