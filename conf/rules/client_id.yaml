# A shared head learns to tell, from the backbone's features, which client an image belongs to.
_target_: flight.rules.ClientID
weight: 1.0  # the weight of this term in the loss, which is summed over the views
temperature: 1.0  # divides the cosines with the clients' prototypes
hidden: null  # the head's hidden width; null is 256, or 2048 on a ResNet
out: null  # the head's output width; null is 64, or 128 on a ResNet
width: null  # the length of the features; null is the backbone's
