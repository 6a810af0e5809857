"""report.html. Python computes every section from the events, and the browser only draws it."""
