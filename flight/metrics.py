"""What a metric's name says about it."""

import re
from collections.abc import Collection, Iterable, Mapping

MODES = {"max": 1, "min": -1}

PERCENTAGES = ("top1", "balanced_accuracy", "macro_f1", "auroc")  # a classifier's scores
VOTERS = "k"  # logged beside the scores that come from a vote of so many neighbours

# The key of one site's score. A site's name may hold slashes.
SITE = re.compile(
    "(?P<scope>global/|(unseen/))?site/(?P<site>.+?)/(?P<score>(?(2)[^/]+|(test|val|train)/.+))"
)

_OWNER = re.compile("^(global/|(client|task)/[^/]+/)")
_LOWER = re.compile(
    r"""[a-z\d]*(loss|error)(es|s)?\d* | errs? | [nr]?r?mse | r?msle | mae | medae | [sw]?mape | mase | nll
    | b?ce | xent | cross_?entropy | perplexity | ppl | bp[bcd] | [cw]er | eer | fpr | fnr | [fk]id | lpips
    | [em]ce | brier | crps | kl | kld | kl_?div | l[12] | huber | hinge | hamming | hausdorff | deviance
    | regret | misclassifi[a-z]+ | (neg|negative)_log_?likelihood | false_(positive|negative)s?""",
    re.VERBOSE,
)
_HIGHER = re.compile(
    r"""top_?(\d+|k) | [a-z]*accuracy | b?acc\d* | f\d(score)? | fscore | fbeta | auc | auroc | rocauc | auprc?
    | precision | recall | sensitivity | specificity | tpr | tnr | m?ap\d* | m?iou | jaccard | dice | r2 | r2score
    | r_squared | explained_variance | (sacre)?bleu\d? | rouge[a-z\d]* | meteor | chrf | exact_match | psnr
    | ssim | mcc | matthews | kappa | pearson | spearman | ndcg | mrr | reward | (log_?)?likelihood""",
    re.VERBOSE,
)
# With one of these, a name is about a score without being one, or is the score turned round.
_DOUBTFUL = {
    "std",
    "stddev",
    "var",
    "gap",
    "drop",
    "gain",
    "change",
    "delta",
    "diff",
    "reduction",
    "improvement",
}
_DOUBTFUL |= {"scale", "neg", "negative", "minus", "inverse", "inv"}


def direction(key: str, declared: Mapping[str, int] | None = None) -> int:
    """1 if more is better, -1 if less is, and 0 if neither `declared` nor the name says."""
    if sign := declared_direction(key, declared or {}):
        return sign
    own = _pooled(key)
    for part in reversed(own.split("/")[-1 if own.startswith("eval/") else 0 :]):  # as in val/loss/total
        if (found := _of_name(part)) is not None:
            return found
    return 0


def declared_direction(key: str, declared: Mapping[str, int]) -> int:
    """The direction given for a key, which also holds for a single client's, task's or site's; or 0."""
    return declared.get(key) or declared.get(_pooled(key).removesuffix("_worst_site"), 0)


def is_test_score(key: str) -> bool:
    """Whether a key is measured on test data, which must choose nothing."""
    return bool({"test", "knn", "unseen"} & set(_pooled(key).split("/")))


def headline(keys: Iterable[str], logged: Collection[str]) -> str | None:
    """The first of the keys that a run has logged. An encoder's `test/top1` does not pass for a classifier's."""
    by_vote = f"test/{VOTERS}" in logged
    return next((key for key in keys if key in logged and not (by_vote and key == "test/top1")), None)


def _pooled(key: str) -> str:
    """A key without the part that says whose score it is."""
    site = SITE.fullmatch(key)
    return _OWNER.sub("", (site["scope"] or "") + site["score"] if site else key)


def _of_name(name: str) -> int | None:
    words = re.findall(r"[a-z]+\d*|\d+", re.sub(r"(?<=[a-z\d])(?=[A-Z][A-Za-z\d])", " ", name).lower())
    phrases = {"_".join(words[start : start + size]) for start in range(len(words)) for size in (1, 2, 3)}
    lower = [phrase for phrase in phrases if _LOWER.fullmatch(phrase)]
    higher = [phrase for phrase in phrases if _HIGHER.fullmatch(phrase)]
    if words[-1:] == ["loss"] and not {"neg", "negative", "minus"} & set(words):  # as in std_loss
        return -1
    if _DOUBTFUL.intersection(words).difference(*(phrase.split("_") for phrase in lower if "_" in phrase)):
        return 0
    if lower and higher:  # top1_error is an error and dice_loss a loss, but l2_accuracy is no distance
        named = any(re.search("loss|err|neg", phrase) for phrase in lower)
        return -1 if named else 0
    return -1 if lower else 1 if higher else None
