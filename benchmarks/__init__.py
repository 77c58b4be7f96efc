"""Speed and memory beside stock TRL. README.md has the method and the figures."""
