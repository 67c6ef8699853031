"""spark-submit jobs/evaluate.py --help"""

import sys

from imbal_spark.app.cli import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
