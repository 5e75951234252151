import pytest

from flight.metrics import direction

LOWER = """loss valloss loss_epoch losses error top1_error top5Err error_rate mse RMSE val_mae mape nll ppl perplexity
cross_entropy negative_log_likelihood MeanSquaredError dice_loss wer ece kl_div fid loss/total l1 std_loss"""
HIGHER = """top1 top1_worst top_5 acc balanced_accuracy MulticlassF1Score BinaryAUROC mAP mIoU dice r2 R2Score bleu
rougeL exact_match psnr log_likelihood recall@5 accuracy/class_3"""
NEITHER = "score top1_std loss_std neg_mse error_reduction accuracy_drop loss_scale norm spread l2_accuracy"


@pytest.mark.parametrize(("names", "sign"), [(LOWER, -1), (HIGHER, 1), (NEITHER, 0)])
def test_a_name_tells_its_direction(names, sign):
    assert [name for name in names.split() if direction(f"val/{name}") != sign] == []


def test_the_names_of_tasks_and_evaluations_say_nothing():
    assert [direction(key) for key in ("task/loss/test/score", "eval/error/score", "eval/error/top1")] == [
        0,
        0,
        1,
    ]


def test_a_declared_direction_wins_for_clients_and_tasks_too():
    keys = ("val/acc", "client/3/val/acc", "task/news/val/acc", "test/acc")
    assert [direction(key, {"val/acc": -1}) for key in keys] == [-1, -1, -1, 1]
