"""Trains a task: `python train.py [task=NAME] [key=value ...]`. See conf/train.yaml."""

import sys

from muster import cli

if __name__ == "__main__":
    sys.exit(cli.run("train"))
