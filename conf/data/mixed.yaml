# Several sources of images for model=multitask. The partition deals each source to its own clients.
name: mixed
sources: null  # required: maps each task's name to its source, as in `{clients: 2, name: mnist}`, with any settings of that data
size: 32  # side in pixels, for all sources
channels: 3  # the colour channels, 1 or 3, for all sources
limit: null  # training images kept of each source that sets no limit of its own
test_limit: null  # test images kept of each source that sets no test_limit of its own
download: true  # fetch the files if they are not there
cache: null  # the folder for decoded images and downloads; null is $FLIGHT_CACHE, else ~/.cache/flight
