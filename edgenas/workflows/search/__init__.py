"""The search policy: what to measure, train and select, within the time budget."""
