"""Tree ensembles beside onnxruntime, through InferenceSession: default models, trained here and exported by default."""

import argparse
import timeit
from functools import partial

import lightgbm
import numpy as np
import onnxmltools
import onnxruntime
import skl2onnx
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from report import print_conditions, print_header, print_row, session
from sklearn import datasets, ensemble

import planish
from planish.numerics import Standard, compare
from planish.options import thread_count

FEATURES, TRAINING_ROWS, ROWS = 30, 3000, 10_000


def exports(x, classes):
    """Train each model, and give it with its name."""
    binary, numbers = (classes == 0).astype(int), x[:, 0] * x[:, 1] + classes
    inputs = [("X", FloatTensorType([None, FEATURES]))]
    from_sklearn = partial(skl2onnx.to_onnx, X=x[:1])
    from_lightgbm = partial(onnxmltools.convert_lightgbm, initial_types=inputs)
    from_xgboost = partial(onnxmltools.convert_xgboost, initial_types=inputs)
    for name, export, model, targets in [
        ("random forest, 3 classes", from_sklearn, ensemble.RandomForestClassifier(random_state=0), classes),
        ("gradient boosting, regression", from_sklearn, ensemble.GradientBoostingRegressor(random_state=0), numbers),
        ("histogram boosting, 2 classes", from_sklearn, ensemble.HistGradientBoostingClassifier(), binary),
        ("LightGBM, 3 classes", from_lightgbm, lightgbm.LGBMClassifier(verbose=-1), classes),
        ("LightGBM, regression", from_lightgbm, lightgbm.LGBMRegressor(verbose=-1), numbers),
        ("XGBoost, 2 classes", from_xgboost, xgboost.XGBClassifier(), binary),
        ("XGBoost, regression", from_xgboost, xgboost.XGBRegressor(), numbers),
    ]:
        yield name, export(model.fit(x, targets)).SerializeToString()


def seconds_per_call(sessions, feeds, rounds):
    """Take turns, and keep each one's best round. The first few in a turn share the cores with the other's threads."""

    def run_all(each):
        for feed in feeds:
            each.run(None, feed)

    turns = [
        [min(timeit.repeat(partial(run_all, each), number=1, repeat=4)) for each in sessions] for _ in range(rounds)
    ]
    return np.min(turns, axis=0) / len(feeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=thread_count(None))
    options = parser.parse_args()
    x, classes = datasets.make_classification(
        TRAINING_ROWS + ROWS, FEATURES, n_informative=15, n_classes=3, random_state=0
    )
    known, fresh = np.split(x.astype(np.float32), [TRAINING_ROWS])
    # Single rows differ from call to call, or the processor would learn their paths by heart.
    singles, batch = [{"X": row[None]} for row in fresh[:1000]], {"X": fresh}

    print_conditions(options.threads, ["planish", "onnxruntime", "scikit-learn", "lightgbm"])
    columns = [(size, "onnxruntime", "speed-up") for size in ("1 row, µs", f"{ROWS:,} rows, ms")]
    print_header(["100 rounds or trees"], [*columns[0], *columns[1]])
    for name, model in exports(known, classes[:TRAINING_ROWS]):
        sessions, cells = [session(runtime, model, options.threads) for runtime in (planish, onnxruntime)], []
        difference = compare(*(each.run(None, batch)[-1] for each in sessions), Standard(1e-5))
        assert not difference.differs, f"{name}: {difference.detail}"
        for feeds, unit in ((singles, 1e6), ([batch], 1e3)):
            ours, theirs = seconds_per_call(sessions, feeds, options.rounds) * unit
            cells += [f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}"]
        print_row(name, *cells)


if __name__ == "__main__":
    main()
