"""The default model for tables beside a linear one, on real data that scikit-learn ships."""

import numpy as np
import pytest
from sklearn import datasets
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, mean_squared_error

import tilegrad as tg
from tilegrad.models._recipe import MLP_FOR_TABLES


def linear_loss(train, valid):
    if not train.classes:
        model = Ridge().fit(train.features, train.labels)
        return mean_squared_error(valid.labels, model.predict(valid.features))
    model = LogisticRegression(max_iter=2000).fit(train.features, train.labels)
    return log_loss(valid.labels, model.predict_proba(valid.features))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["diabetes", "breast_cancer", "wine"])
def test_the_held_out_loss_is_within_a_tenth_of_a_linear_model(name, tmp_path):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    np.savetxt(path := tmp_path / "t.csv", np.column_stack([y, x]), "%.8g", ",")
    train, valid = tg.data.load(path, label=1, classify=name != "diabetes")
    tg.manual_seed(0)
    result = tg.fit(tg.models.build("mlp", train.shape, train.outputs), train, valid, device="cpu")
    assert result.loss <= 1.1 * linear_loss(train, valid)


def test_weight_decay_weakens_with_more_rows_and_keeps_its_effect_at_any_rate():
    decays = [MLP_FOR_TABLES.adapted(rows).weight_decay for rows in (30, 4096, 409_600)]
    assert decays == pytest.approx([6.25, 6.25, 0.0625])
    assert MLP_FOR_TABLES.adapted(4096, lr=0.05).weight_decay == pytest.approx(0.0625)
