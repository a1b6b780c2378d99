"""The HTML report, and plots for notebooks."""
