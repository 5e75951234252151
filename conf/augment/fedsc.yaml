# FedSC's views: those of moco, with larger crops.
name: fedsc
crop_min: 0.2  # least share of the area that a resized crop keeps; 1 turns it off
crop_aspect: 1.3333333333333333  # a crop's width over height lies between this and its inverse
flip: 0.5  # probability of a horizontal flip
pad: 0  # black pixels added on each side before a crop of the old size
pad_probability: 1.0  # probability that an image is padded and cropped
rotation: 0.0  # the largest rotation in degrees, either way
jitter: 0.8  # probability of varying brightness, contrast, saturation and hue together, in random order
brightness: 0.4  # jitter multiplies the brightness by a factor within this distance of 1
contrast: 0.4  # jitter multiplies the contrast by a factor within this distance of 1
saturation: 0.4  # jitter multiplies the saturation by a factor within this distance of 1
hue: 0.1  # jitter shifts the hue by up to this share of the colour circle
greyscale: 0.2  # probability that a colour image is turned grey
blur: 0.0  # probability of a Gaussian blur
