# Several sources of images for model=multitask. The partition deals each source to its own clients.
name: mixed
sources: null  # task name: {clients: N, name: a choice of data, and its settings}; required
size: 32  # side in pixels, for all
channels: 3  # 1 or 3, for all
limit: null  # training images kept of each source that sets no limit of its own
test_limit: null  # likewise for test images
download: true  # fetch the files if they are not there
cache: null  # null is $FLIGHT_CACHE, else ~/.cache/flight
