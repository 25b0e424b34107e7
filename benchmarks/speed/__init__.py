"""`make bench`: the toolkit beside the stock trainers."""
