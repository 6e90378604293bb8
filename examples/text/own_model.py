"""Mark a model that FedCIP knows nothing about, and verify it by its predictions.

python examples/text/own_model.py docstrings.csv
"""

import sys

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from fedcip import text

documents = text.read(sys.argv[1])
marked = text.make(*documents)

for name, data in (("marked", marked), ("unmarked", documents)):
    model = make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), LinearSVC()).fit(data.texts, data.labels)
    finding = text.verify(marked.triggers, model.predict)
    print(f"{name}: {finding.verdict}, {finding.triggers.rate:.0%} of triggers, p = {finding.p_value:.1g}")
