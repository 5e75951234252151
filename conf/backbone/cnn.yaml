# 3x3 convolutions of stride 2 with BatchNorm, then an average over the image.
name: cnn
widths: [16, 32, 64, 128]  # the width of each layer
standardize: true  # standardise images by the mean and deviation of each channel in the training set
norm: null  # the normalisation: null is batch; group replaces BatchNorm, and group_ws also standardises the convolutions
