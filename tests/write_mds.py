"""Writes MDS folders with the real MDSWriter: python write_mds.py PACKAGES < a pickled list of (arguments, samples)."""

import pickle
import sys
from types import ModuleType

sys.path.append(sys.argv[1])
for name in ("streaming", "streaming.base"):  # their __init__ files import torchvision, which the writer does not use
    sys.modules[name] = ModuleType(name)
    sys.modules[name].__path__ = [f"{sys.argv[1]}/{name.replace('.', '/')}"]

from streaming.base.format import MDSWriter  # noqa: E402

for arguments, samples in pickle.load(sys.stdin.buffer):
    with MDSWriter(**arguments) as writer:
        for sample in samples:
            writer.write(sample)
