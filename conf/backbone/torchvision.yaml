# Any of torchvision's classification networks, without its last layer.
name: torchvision
arch: null  # required: torchvision's name for it, such as vit_b_16, or with its weights resnet50.IMAGENET1K_V1
pretrained: false  # start from torchvision's weights, which it downloads once
mean: null  # subtracted from each channel; null is what the weights of that arch expect
std: null  # divides each channel after the mean is subtracted; give it together with mean
norm: null  # the normalisation: null is batch; group replaces BatchNorm, and group_ws also standardises the convolutions
