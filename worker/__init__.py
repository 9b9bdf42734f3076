"""One replica: an engine, its store, and the Ray actor that hosts them."""
