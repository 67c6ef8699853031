"""spark-submit jobs/rebalance.py --help"""

import sys

from imbal_spark.app.cli import main

if __name__ == "__main__":
    main(["rebalance", *sys.argv[1:]])
