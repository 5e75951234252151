"""Federated LoRA: five clients adapt a pretrained DINOv2 to handwritten digits, and send only the adapters.

pip install transformers peft
python examples/lora.py
"""

import torch
from lightning import LightningModule
from peft import LoraConfig, get_peft_model
from torch.nn import functional as F
from transformers import AutoModelForImageClassification

from flight import Federation, LocalTraining
from flight.data import load_images, partition

SIZE = 56  # pixels, which make 4 × 4 of DINOv2's patches


class Lora(LightningModule):
    """peft freezes the pretrained weights. Only the adapters and the new classifier need a gradient."""

    def __init__(self, pretrained, classes, rank=4, lr=1e-3):
        super().__init__()
        self.lr = lr
        base = AutoModelForImageClassification.from_pretrained(pretrained, num_labels=classes)
        config = LoraConfig(r=rank, target_modules="all-linear", modules_to_save=["classifier"])
        self.network = get_peft_model(base, config).train()  # Hugging Face loads models in evaluation mode

    def forward(self, images):
        """Logits for grey images with values from 0 to 1."""
        pixels = F.interpolate(2 * images - 1, SIZE, mode="bilinear").expand(-1, 3, -1, -1)
        return self.network(pixel_values=pixels).logits

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return F.cross_entropy(self(images), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=self.lr)


def main(pretrained="facebook/dinov2-small", rounds=5, steps=8, send_frozen=False, output=None):
    digits = load_images("digits")
    torch.manual_seed(0)
    federation = Federation(
        Lora(pretrained, classes=10),
        partition(digits, "iid", clients=5, seed=0).train,
        local=LocalTraining(steps=steps, batch_size=16),
        test_data=digits.test,
        send_frozen=send_frozen,
        output=output,
    )
    return federation.fit(rounds=rounds)


if __name__ == "__main__":
    result = main()
    print(result.metrics[["round", "bytes/up", "test/top1"]].to_string(index=False))
    result.model.network.print_trainable_parameters()
