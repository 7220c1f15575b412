"""One offline HTML page on whether it worked. It has no script, and asks for nothing."""
