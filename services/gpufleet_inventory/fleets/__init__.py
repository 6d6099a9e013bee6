"""The fleets that were applied, and the Kubernetes clusters behind them."""
