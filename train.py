"""The launch script: python train.py CONFIG [key=value ...]"""

import sys

from baton.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
