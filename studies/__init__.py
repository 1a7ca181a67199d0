"""The evidence for caba. Each study is `python -m studies.NAME`, and uses only the public API."""
