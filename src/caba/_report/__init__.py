"""Reports: one decision and the history around it, as a page or as Markdown. They measure nothing."""
