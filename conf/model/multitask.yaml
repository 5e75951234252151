# A shared backbone, and on each client a head for the classes that it holds.
name: multitask
_target_: flight.models.MultiTask
hidden: null  # the hidden width of the projectors of ATC's objectives; null is 256, or the published width on a ResNet
out: null  # the projectors' output width; null is 64, or the published width on a ResNet
temperature: 0.5  # the temperature of the SimCLR objective
dropout: 0.1  # the dropout rate in the head that feeds ATC's contrastive loss
