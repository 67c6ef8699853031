"""spark-submit jobs/compare.py --help"""

import sys

from imbal_spark.app.cli import main

if __name__ == "__main__":
    main(["compare", *sys.argv[1:]])
