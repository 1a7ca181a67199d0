"""scikit-learn estimators and Pipelines, boosters, and anything else with `predict_proba`."""
