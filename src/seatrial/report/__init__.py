"""Results drawn for people and for CI: terminal, HTML, Markdown and JUnit."""
