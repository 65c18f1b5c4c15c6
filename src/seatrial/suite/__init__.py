"""The suite file, and the runner that gates a release on it."""
