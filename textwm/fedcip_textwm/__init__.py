"""A black-box TF-IDF watermark for text classifiers."""
