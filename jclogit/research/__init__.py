"""Train predictors under the conditional likelihood."""
