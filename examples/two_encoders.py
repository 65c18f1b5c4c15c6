"""Match two encoders' embeddings of the same sentences, with no known pairs.

Usage: python examples/two_encoders.py FILE, where FILE is English text of several hundred sentences or more. It needs
sentence-transformers, and downloads two models (about 0.5 GB) the first time.
"""

import re
import sys
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer

from seatrial.data.procrustes import align

text = Path(sys.argv[1]).read_text(encoding="utf-8")
distinct = dict.fromkeys(" ".join(each.split()) for each in re.split(r"(?<=[.?!])\s", text))
sentences = [each for each in distinct if 6 <= len(each.split()) <= 22][:1000]

old = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(sentences)  # 384 dimensions
new = SentenceTransformer("sentence-transformers/all-mpnet-base-v2").encode(sentences)  # 768 dimensions
order = np.random.default_rng(0).permutation(len(sentences))

fit = align(old, new[order])
right = order[fit.matching] == np.arange(len(sentences))
print(f"{right.sum():,} of {len(sentences):,} rows were matched rightly. Trusted: {fit.trusted}.")
