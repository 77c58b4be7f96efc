"""A whole dataset with a model: checking its rows, rehearsing its rewards, and loading rows ahead of their step."""
