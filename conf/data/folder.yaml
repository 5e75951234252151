# Your own image files, in folders that may name their split, site and class.
name: folder
root: null  # the folder of images; required
layout: auto  # flat, or the folder levels from the top: class, split/class, site/class, site, ...
literal: null  # true takes each folder for what its level says, even one called images or masks
limit: null  # keep this many training images, stratified and chosen by the seed
test_limit: null  # keep this many test images, stratified and the same for every seed
size: null  # side in pixels; null is the images' own if all are one square of up to 128, else 64
channels: null  # the colour channels, 1 or 3; null is 3
cache: null  # the folder for decoded images and downloads; null is $FLIGHT_CACHE, else ~/.cache/flight
test_split: auto  # the split that is scored: test or val; auto is test if there is one, else val; none uses neither
test_fraction: 0.2  # the share of each class that is held out when there is no labelled test split
labelled_root: null  # a labelled folder or manifest that scores unlabelled training
labelled_layout: auto  # the layout of labelled_root, if that is a folder
skip_unreadable: false  # leave out and record missing or broken images instead of stopping
fit: crop  # how an image becomes square: crop (the centre), pad or stretch
background: white  # the colour under transparent pixels and in padding
pixel_min: null  # the value that is black in 16-bit, 32-bit and floating-point images; null is 0
pixel_max: null  # the value that is white in such images; null is 65535 for integers and 1 for floats
