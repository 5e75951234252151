# CIFAR-10: colour photographs of ten classes.
name: cifar10
root: null  # where the Python archive is unpacked; null is downloads/ in the cache
download: true  # fetch the files if they are not there
limit: null  # keep this many training images, stratified and chosen by the seed
test_limit: null  # keep this many test images, stratified and the same for every seed
size: null  # side in pixels; null is 32
channels: null  # the colour channels, 1 or 3; null is 3
cache: null  # the folder for decoded images and downloads; null is $FLIGHT_CACHE, else ~/.cache/flight
