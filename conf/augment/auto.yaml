# none for supervised and text models, gentle for digits and MNIST, moco for MoCo's first version, else standard.
name: auto
