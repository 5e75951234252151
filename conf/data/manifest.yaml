# Your own image files, listed in a table that may give their split, site and class.
name: manifest
root: null  # the CSV or TSV file; required. Its paths start from its own folder
images: null  # the folder of the images, beside the table or from here; null looks in the table's folder
extension: null  # the images' extension, such as jpg, where an id fits several files or the table gives another one
encoding: null  # the table's text encoding, such as cp1252; null detects it, and reports what it found
path_column: null  # the header of the images' paths; null looks for the usual ones (path, file, ...)
label_column: null  # the header of the labels; null looks for the usual ones (label, class, ...), and none reads no labels
client_column: null  # the header of the sites; null looks for the usual ones (client, site, ...), and none reads no sites
split_column: null  # the header of the splits; null looks for the usual ones (split, subset, ...), and none reads no splits
group_column: null  # a header such as patient; the images of a group stay on one side of every split that flight draws
literal: null  # true takes labels from the label column alone, each cell as one class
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
