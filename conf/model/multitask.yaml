# A shared backbone, and on each client a head for the classes that it holds.
name: multitask
_target_: flight.models.MultiTask
hidden: null  # in the projectors of ATC's objectives; null is 256, or the published width on a ResNet
out: null  # null is 64, or the published width on a ResNet
temperature: 0.5  # SimCLR's
dropout: 0.1  # in the head under the contrastive loss
