"""Print the ROC AUC of the anomaly detectors beside scikit-learn's. Each is fitted on all rows, without labels."""

import warnings

from sklearn.covariance import MinCovDet
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score

from benchmarks import datasets
from jaxml import anomaly

SETS = "cardio", "thyroid", "shuttle", "mammography"
DETECTORS = {
    "`anomaly.fit(X)`": lambda X: anomaly.fit(X).anomaly_score(X),
    '`covariance="diag"`': lambda X: anomaly.fit(X, covariance="diag").anomaly_score(X),
    "`robust=True`": lambda X: anomaly.fit(X, robust=True).anomaly_score(X),
    "`components=3`": lambda X: anomaly.fit(X, components=3).anomaly_score(X),
    "scikit-learn `MinCovDet`": lambda X: MinCovDet(random_state=0).fit(X).mahalanobis(X),
    "scikit-learn `IsolationForest`": lambda X: -IsolationForest(random_state=0).fit(X).score_samples(X),
}

if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="sklearn")
    sets = [datasets.anomalies(name) for name in SETS]
    print(f"| detector | {' | '.join(SETS)} |\n|{' --- |' * (len(SETS) + 1)}")
    for name, score in DETECTORS.items():
        print(f"| {name} |", *(f"{roc_auc_score(data['y'], score(data['X'])):.3f} |" for data in sets))
