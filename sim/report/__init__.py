"""One HTML page about a run, with no script and nothing to fetch. The template escapes all text."""
