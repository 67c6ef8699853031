"""spark-submit jobs/score.py --help"""

import sys

from imbal_spark.app.cli import main

if __name__ == "__main__":
    main(["score", *sys.argv[1:]])
