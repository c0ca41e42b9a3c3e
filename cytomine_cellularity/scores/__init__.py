"""From classified nuclei to scores: pure functions."""
