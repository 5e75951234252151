# none for supervised and text models, gentle for digits and MNIST, moco for model=moco, else standard.
name: auto
