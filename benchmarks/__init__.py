"""Speed and memory beside stock TRL. docs/performance.md has the method and the figures."""
