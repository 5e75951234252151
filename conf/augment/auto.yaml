# Picks one of the others: `none` for supervised and text models, `gentle` for digits and MNIST, `moco` for MoCo's
# first version, their own for FedSC, Orchestra and FedU2, and otherwise `standard`.
name: auto
