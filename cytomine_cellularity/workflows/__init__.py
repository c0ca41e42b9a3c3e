"""The only place where sources, the analysis and sinks meet."""
