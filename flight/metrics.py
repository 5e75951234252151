"""What a metric's name says about it."""


def direction(key: str) -> int:
    """1 if more is better, -1 if less is, and 0 if the name does not say."""
    words = set(key.rpartition("/")[2].split("_"))
    if "std" in words:
        return 0
    if words & {"loss", "error"}:
        return -1
    return 1 if words & {"top1", "top5", "acc", "accuracy", "f1", "auc", "auroc"} else 0
