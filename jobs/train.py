"""spark-submit jobs/train.py --help"""

import sys

from imbal_spark.app.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
