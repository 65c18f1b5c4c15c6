"""XGBoost, LightGBM, CatBoost, ONNX and torch models, each run by its own library behind scikit-learn's interface."""
