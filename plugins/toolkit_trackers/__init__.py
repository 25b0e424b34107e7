"""An add-on that sends each run's metrics to the trackers named in `--report-to`."""
