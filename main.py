"""The front door: `python main.py --config=configs/speech.py`. See `python main.py --help`."""

import sys

from input_pipeline.cli import main

if __name__ == "__main__":
    sys.exit(main())
