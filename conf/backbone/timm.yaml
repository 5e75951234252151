# Any network of timm, without its classifier. It needs the extra: `pip install '.[timm]'`.
name: timm
arch: null  # required: timm's name for it, such as resnet18.a1_in1k or vit_small_patch16_224.dino
pretrained: false  # start from timm's weights, which it downloads once
mean: null  # subtracted from each channel; null is what the weights of that arch expect
std: null  # divides each channel after the mean is subtracted; give it together with mean
norm: null  # the normalisation: null is batch; group replaces BatchNorm, and group_ws also standardises the convolutions
