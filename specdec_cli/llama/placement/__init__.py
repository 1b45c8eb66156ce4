"""Where a model runs, and what its passes cost there."""
