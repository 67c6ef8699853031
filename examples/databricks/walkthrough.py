# Databricks notebook source
# MAGIC %md
# MAGIC # From a raw table to a scored one
# MAGIC Install the imbal-spark wheel in the notebook's environment, without the `spark` extra.
# MAGIC On serverless, `scratch_dir` must name a volume that you can write.

# COMMAND ----------

from imbal_spark import SMOTE, BalancedBaggingClassifier, TomekLinks, evaluate, run_job, stratified_split

dbutils.widgets.text("source_table", "main.risk.payments")
dbutils.widgets.text("label", "fraud")
dbutils.widgets.text("scored_table", "main.risk.payments_scored")
dbutils.widgets.text("volume", "/Volumes/main/risk/imbal")
source, label, target, volume = map(dbutils.widgets.get, ["source_table", "label", "scored_table", "volume"])

# COMMAND ----------

# MAGIC %md
# MAGIC Split first: rows that are resampled before the split leak into the test set.

# COMMAND ----------

train, test = stratified_split(spark.table(source), label_col=label)

# COMMAND ----------

# MAGIC %md
# MAGIC To get rebalanced rows for your own learner, chain samplers. Each stores a report in `report_`.

# COMMAND ----------

tomek = TomekLinks(label_col=label, scratch_dir=f"{volume}/scratch")
smote = SMOTE(label_col=label, sampling_strategy=0.25, scratch_dir=f"{volume}/scratch")
display(smote.fit_resample(tomek.fit_resample(train)).groupBy(label, "is_synthetic").count())
displayHTML(smote.report_._repr_html_())
tomek.release()
smote.release()

# COMMAND ----------

# MAGIC %md
# MAGIC Bagging needs no resampling. Its scores are calibrated, and its threshold is chosen on out-of-bag rows.

# COMMAND ----------

model = BalancedBaggingClassifier(label_col=label).fit(train)
metrics = evaluate(model.transform(test), label_col=label)
displayHTML(metrics._repr_html_())
model.write().overwrite().save(f"{volume}/model")

# COMMAND ----------

# MAGIC %md
# MAGIC The score job replaces the table and writes a report. `databricks.yml` schedules the same job to run nightly.

# COMMAND ----------

report = run_job(
    "score",
    {
        "input": {"table": source},
        "model": {"path": f"{volume}/model"},
        "output": {"table": target, "mode": "overwrite"},
        "report": {"dir": f"{volume}/reports"},
        "scratch_dir": f"{volume}/scratch",
    },
)
displayHTML(report._repr_html_())
