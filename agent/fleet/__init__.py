"""Shadow trials, reports and captures on a device; and reading a fleet's reports."""
