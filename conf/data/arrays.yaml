# Your own images, as arrays in one .npz file.
name: arrays
root: null  # the .npz file, with train_images, train_labels and the same for val or test; required
limit: null  # keep this many training images, stratified and chosen by the seed
test_limit: null  # keep this many test images, stratified and the same for every seed
size: null  # side in pixels; null is the images' own if they are squares of up to 128, else 64
channels: null  # the colour channels, 1 or 3; null is the images' own
cache: null  # the folder for decoded images and downloads; null is $FLIGHT_CACHE, else ~/.cache/flight
test_split: auto  # the split that is scored: test or val; auto is test if there is one, else val; none uses neither
test_fraction: 0.2  # the share of each class that is held out when there is no labelled test split
fit: crop  # how an image becomes square: crop (the centre), pad or stretch
background: white  # the colour under transparent pixels and in padding
pixel_min: null  # the value that is black in images of another type than uint8; null is 0
pixel_max: null  # the value that is white in such images; null is 65535 for integers and 1 for floats
