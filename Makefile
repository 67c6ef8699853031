# Each target sets up what it needs. Only Python 3.11+ and Java 17+ have to be there (and Maven for the jars).
# PYTHON creates VENV if it does not exist. To try a second Python: make test PYTHON=python3.14 VENV=.venv-3.14
PYTHON ?= python3
VENV ?= .venv
FLOOR_PYTHON ?= python3.11
# The tests that are repeated on Connect and on the oldest versions: `contract`, or its subset `smoke`.
MARKER ?= contract

PYTEST = -m pytest -q -n 2 --dist worksteal
PIP_INSTALL = -m pip install -q --no-compile --disable-pip-version-check
JAVA = $(if $(JAVA_HOME),$(JAVA_HOME)/bin/java,java)
JARS = io.delta:delta-spark_4.1_2.13:4.1.0 io.delta:delta-storage:4.1.0 org.apache.iceberg:iceberg-spark-runtime-4.1_2.13:1.11.0

# Modules are byte-compiled on first import. Without that cache, every Spark worker compiles pandas and SciPy again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint test-connect test-floor test-floor-connect test-warehouse test-cluster test-install \
  test-real-data docs tutorial bench bundle java
.SECONDARY:

demo: java $(VENV)/ready
	@$(VENV)/bin/imbal-spark rebalance --config conf/rebalance.toml --mode overwrite

test: java $(VENV)/ready-test
	$(VENV)/bin/python $(PYTEST) $(ARGS)

test-slow: java $(VENV)/ready-test
	$(VENV)/bin/python $(PYTEST) -m 'slow and not warehouse' $(ARGS)

lint: $(VENV)/ready-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

test-connect: java $(VENV)/ready-test
	IMBAL_SPARK_SESSION=connect $(VENV)/bin/python $(PYTEST) -m '$(MARKER) and not warehouse' $(ARGS)

test-floor: java .venv-floor/ready
	IMBAL_SPARK_FLOOR=1 .venv-floor/bin/python $(PYTEST) -m '$(MARKER) and not warehouse' $(ARGS)

# This server cannot be told to bind to loopback, so it gets a network with nothing else in it. Linux only.
test-floor-connect: java .venv-floor/ready .venv-floor/connect.jar
	IMBAL_SPARK_FLOOR=1 IMBAL_SPARK_SESSION=connect SPARK_DIST_CLASSPATH=$(CURDIR)/.venv-floor/connect.jar \
	  unshare -rn sh -c "ip link set lo up && .venv-floor/bin/python $(PYTEST) -m '$(MARKER) and not warehouse' $(ARGS)"

test-warehouse: java .venv-spark41/ready .jars/ready
	IMBAL_SPARK_JARS=.jars .venv-spark41/bin/python $(PYTEST) -m warehouse $(ARGS)

test-cluster: java $(VENV)/ready-test bundle
	$(VENV)/bin/python -m pytest -q -m cluster $(ARGS)

test-install: java $(VENV)/ready-test
	$(VENV)/bin/python -m pytest -q -m install tests/test_install.py $(ARGS)

test-real-data: java $(VENV)/ready-test
	$(VENV)/bin/python $(PYTEST) -m real_data $(ARGS)

# The manual and the API reference, in build/docs. A warning, such as a broken link, fails the build.
docs: $(VENV)/ready-docs
	rm -rf build/docs docs/generated
	$(VENV)/bin/python -m sphinx --quiet --fail-on-warning docs build/docs

# Rewrites the outputs and the plots of docs/tutorial.md.
tutorial: java $(VENV)/ready-test
	IMBAL_SPARK_REWRITE_TUTORIAL=1 $(VENV)/bin/python -m pytest -q -m slow tests/test_tutorial.py

bench: java $(VENV)/ready-bench
	env -u OPENBLAS_NUM_THREADS -u OPENBLAS_CORETYPE $(VENV)/bin/python benchmarks/run.py $(ARGS)

# The package and its dependencies, without Spark, for spark-submit --archives.
bundle: $(VENV)/ready
	rm -rf build dist/deps
	$(VENV)/bin/python $(PIP_INSTALL) --no-warn-conflicts --target dist/deps -c $(VENV)/runtime-versions.txt .
	cd dist/deps && tar -cf ../deps.tar *

java:
	@"$(JAVA)" -version 2>&1 | grep -Eq 'version "(1[7-9]|[2-9][0-9])' || \
	  { echo "Spark needs Java 17 or newer: install it, and put it on PATH or set JAVA_HOME."; exit 1; }

.jars/ready:
	for jar in $(JARS); do mvn -B -q dependency:copy -Dartifact=$$jar -DoutputDirectory=.jars || exit 1; done
	@touch $@

.venv-floor/connect.jar: .venv-floor/ready
	mvn -B -q dependency:copy -Dartifact=org.apache.spark:spark-connect_2.12:3.5.0 -DoutputDirectory=.venv-floor
	mv .venv-floor/spark-connect_2.12-3.5.0.jar $@ && touch $@

create_venv = @echo "Setting up $(@D) (once; this takes a minute or two) ..."; test -x $(@D)/bin/python || $(1) -m venv $(@D)

$(VENV)/ready: pyproject.toml
	$(call create_venv,$(PYTHON))
	@$(@D)/bin/python $(PIP_INSTALL) -e '.[spark,plots]'
	@$(@D)/bin/python -m pip freeze --exclude-editable > $(@D)/runtime-versions.txt
	@touch $@

# An extra can downgrade a runtime dependency: imbalanced-learn, the tests' reference, lags behind scikit-learn.
# The second command restores the versions that a user's installation selects.
$(VENV)/ready-%: $(VENV)/ready
	@$(@D)/bin/python $(PIP_INSTALL) -e '.[$*]'
	@$(@D)/bin/python $(PIP_INSTALL) --no-deps -r $(@D)/runtime-versions.txt
	@touch $@

# Without [connect] on a pin, an older pip downloads every release of pyspark in turn.
.venv-spark41/ready: pyproject.toml
	$(call create_venv,$(PYTHON))
	@$(@D)/bin/python $(PIP_INSTALL) -e '.[test,mlflow]' 'pyspark[connect,sql]==4.1.*'
	@touch $@

# Every minimum in pyproject.toml, exactly. The build is not isolated, so that it uses the minimum setuptools too.
# contourpy and imbalanced-learn are the last releases that accept those minimums.
.venv-floor/ready: pyproject.toml .ci/pin_minimums.py
	$(call create_venv,$(FLOOR_PYTHON))
	@$(@D)/bin/python .ci/pin_minimums.py > $(@D)/minimums.txt
	@$(@D)/bin/python $(PIP_INSTALL) -c $(@D)/minimums.txt setuptools wheel
	@$(@D)/bin/python $(PIP_INSTALL) -c $(@D)/minimums.txt --no-build-isolation -e '.[test]' \
	  'contourpy==1.0.*' 'imbalanced-learn==0.12.*'
	@touch $@
