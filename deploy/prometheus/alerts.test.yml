# promtool test rules alerts.test.yml. Everything is well for ten minutes, and then nothing is.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - series: up{job="eigenstream", instance="s"}
        values: 1x10 0x15
      - series: eigenstream_worker_last_seen_timestamp_seconds{instance="s", job_name="j", worker="w"}
        values: 0+60x10 600x15
      - series: eigenstream_worker_last_seen_timestamp_seconds{instance="t", job_name="j", worker="w"}
        values: 0+60x10 600x15
      - series: eigenstream_worker_outlier{instance="s", job_name="j", worker="w", stream="data"}
        values: _x11 1x15
      - series: eigenstream_worker_outlier{instance="t", job_name="j", worker="w", stream="more"}
        values: _x11 1x15
      - series: eigenstream_stream_rows_total{instance="s", job_name="j", stream="data"}
        values: 0+100x10 1000x15
      - series: eigenstream_job_expects_rows{instance="s", job_name="j"}
        values: 1x26
      - series: eigenstream_stream_rows_total{instance="s", job_name="done", stream="data"}
        values: 1000x26
      - series: eigenstream_job_expects_rows{instance="s", job_name="done"}
        values: 0x26
      - series: eigenstream_stream_failed_updates_total{instance="s", job_name="j", stream="data"}
        values: 0x10 1+1x15
      - series: eigenstream_subspace_orthogonality_defect{instance="s", job_name="j", stream="data"}
        values: 0.000001x10 0.01x15
      - series: eigenstream_pushes_total{instance="s", outcome="refused"}
        values: 0x10 1+1x15
      - series: eigenstream_pushes_total{instance="s", outcome="deferred"}
        values: 0x10 1+1x15
      - series: eigenstream_pushes_total{instance="t", outcome="deferred"} # a passing shortage
        values: 0x20 5x5
      - series: eigenstream_pushes_total{instance="s", outcome="accepted"}
        values: 0+50x26
      - series: eigenstream_last_checkpoint_timestamp_seconds{instance="s"}
        values: 0+60x10 600x15
    promql_expr_test:
      - expr: ALERTS
        eval_time: 10m
        exp_samples: []
      - expr: count by (alertname, job_name) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="EigenstreamServerDown"}', value: 1}
          - {labels: '{alertname="EigenstreamWorkerStale", job_name="j"}', value: 1}
          - {labels: '{alertname="EigenstreamWorkerOutlier", job_name="j"}', value: 1}
          - {labels: '{alertname="EigenstreamStreamStalled", job_name="j"}', value: 1}
          - {labels: '{alertname="EigenstreamUpdatesFailing", job_name="j"}', value: 1}
          - {labels: '{alertname="EigenstreamOrthogonalityLost", job_name="j"}', value: 1}
          - {labels: '{alertname="EigenstreamPushesRefused"}', value: 1}
          - {labels: '{alertname="EigenstreamPushesDeferred"}', value: 1}
          - {labels: '{alertname="EigenstreamCheckpointOld"}', value: 1}
