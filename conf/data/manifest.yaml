name: manifest
root: null  # the CSV or TSV file; required. Its paths start from its own folder
images: null  # the folder of the images, beside the table or from here; null looks in the table's folder
extension: null  # such as jpg, where an id fits several files or the table gives another extension
encoding: null  # such as cp1252; null detects it, and reports what it found
path_column: null  # a header, where the usual ones (path, file, ...) do not serve
label_column: null  # likewise (label, class, ...); none reads no labels
client_column: null  # likewise (client, site, ...); none reads no clients
split_column: null  # likewise (split, subset, ...); none reads no splits
group_column: null  # such as patient; the images of a group stay on one side of every split that flight draws
literal: null  # true takes labels from the label column alone, each cell as one class
limit: null  # keep this many training images, stratified and chosen by the seed
test_limit: null  # keep this many test images, stratified and the same for every seed
size: null  # side in pixels; null is the images' own if all are one square of up to 128, else 64
channels: null  # 1 or 3; null is 3
cache: null  # null is $FLIGHT_CACHE, else ~/.cache/flight
test_split: auto  # test or val; auto is test if there is one, else val; none uses neither
test_fraction: 0.2  # held out of each class when there is no labelled test split
labelled_root: null  # a labelled folder or manifest that scores unlabelled training
labelled_layout: auto  # the layout of that folder
skip_unreadable: false  # leave out and record missing or broken images instead of stopping
fit: crop  # how an image becomes square: crop (the centre), pad or stretch
background: white  # under transparency and in padding
pixel_min: null  # black in 16-bit, 32-bit and floating-point images; null is 0
pixel_max: null  # white in them; null is 65535 for integers and 1 for floats
