"""The text classifiers that FedCIP can train or query."""
