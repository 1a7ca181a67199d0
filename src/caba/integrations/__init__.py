"""caba in other tools: `caba.integrations.mlflow` and `caba.integrations.transformers`."""
