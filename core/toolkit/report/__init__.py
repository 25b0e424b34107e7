"""One offline HTML page about one run or several, made from `run.json` and `events.jsonl`."""
