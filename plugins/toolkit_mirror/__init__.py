"""`--mirror-to URL`: keeps a copy of a run on any fsspec store, and resumes from it."""
