"""Evaluates a run: `python evaluate.py checkpoint=RUN [key=value ...]`. See conf/evaluate.yaml."""

import sys

from muster import cli

if __name__ == "__main__":
    sys.exit(cli.run("evaluate"))
