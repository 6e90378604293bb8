"""The result of an audit, as JSON, text and a page."""
