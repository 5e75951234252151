# FedU2's views: the standard ones, with larger crops.
name: fedu2
crop_min: 0.2  # least share of the area that a resized crop keeps; 1 turns it off
crop_aspect: 1.3333333333333333  # a crop's width over height lies between this and its inverse
flip: 0.5  # probability of a horizontal flip
pad: 0  # black pixels added on each side before a crop of the old size
pad_probability: 1.0
rotation: 0.0  # most degrees either way
jitter: 0.8  # probability of the next four together, in random order
brightness: 0.8
contrast: 0.8
saturation: 0.8
hue: 0.2
greyscale: 0.2  # probability
blur: 0.0  # probability
