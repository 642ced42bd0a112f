"""What is made from a run: plots, videos, data sets and exports."""
