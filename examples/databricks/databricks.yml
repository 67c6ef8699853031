# An asset bundle that rebalances and scores one day each night, on serverless compute.
# The model is the one that walkthrough.py saves.
bundle:
  name: imbal-spark-nightly

variables:
  schema:
    default: main.risk
  volume:
    default: /Volumes/main/risk/imbal

artifacts:
  imbal_spark:
    type: whl
    path: ../..
    build: pip wheel --no-deps --wheel-dir dist .

sync:
  paths: [., ../../dist]

resources:
  jobs:
    nightly:
      name: imbal-spark nightly
      max_concurrent_runs: 1
      schedule:
        quartz_cron_expression: 0 30 23 * * ?
        timezone_id: UTC
      parameters:
        - name: run-date
          default: "{{job.start_time.iso_date}}"
      environments:
        - environment_key: default
          spec:
            environment_version: "2"
            dependencies: [../../dist/*.whl]
      tasks:
        - task_key: rebalance
          environment_key: default
          python_wheel_task:
            package_name: imbal_spark
            entry_point: imbal-spark
            parameters:
              - rebalance
              - --input-table=${var.schema}.payments
              - --output-table=${var.schema}.payments_balanced
              - --label=fraud
              - --steps=tomek,smote
              - --date-col=day
              - --run-date={{job.parameters.run-date}}
              - --mode=overwrite
              - --scratch-dir=${var.volume}/scratch
              - --report-dir=${var.volume}/reports
        - task_key: score
          environment_key: default
          python_wheel_task:
            package_name: imbal_spark
            entry_point: imbal-spark
            parameters:
              - score
              - --input-table=${var.schema}.payments
              - --output-table=${var.schema}.payments_scored
              - --model=${var.volume}/model
              - --date-col=day
              - --run-date={{job.parameters.run-date}}
              - --mode=overwrite
              - --scratch-dir=${var.volume}/scratch
              - --report-dir=${var.volume}/reports
