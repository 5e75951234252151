# none for supervised and text models, gentle for digits and MNIST, moco for MoCo's first version, their own
# for FedSC, Orchestra and FedU2, else standard.
name: auto
