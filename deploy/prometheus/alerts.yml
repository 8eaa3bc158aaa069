# docs/monitoring.md says what to do about each.
groups:
  - name: eigenstream
    rules:
      - alert: EigenstreamServerDown
        expr: up{job="eigenstream"} < 1
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "The server at {{ $labels.instance }} does not answer."

      - alert: EigenstreamWorkerStale
        expr: time() - min by (job_name, worker) (eigenstream_worker_last_seen_timestamp_seconds) > 30
        labels: {severity: warning}
        annotations:
          summary: "Worker {{ $labels.worker }} of {{ $labels.job_name }} has gone silent."

      - alert: EigenstreamWorkerOutlier
        expr: max by (job_name, worker) (eigenstream_worker_outlier) > 0
        labels: {severity: page}
        annotations:
          summary: "The values of worker {{ $labels.worker }} swamp the other rows of {{ $labels.job_name }}."

      - alert: EigenstreamStreamStalled
        expr: >-
          (rate(eigenstream_stream_rows_total[5m])
          and on (instance, job_name) eigenstream_job_expects_rows == 1) <= 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "Stream {{ $labels.stream }} of {{ $labels.job_name }} takes in no rows."

      - alert: EigenstreamUpdatesFailing
        expr: increase(eigenstream_stream_failed_updates_total[5m]) > 0
        labels: {severity: page}
        annotations:
          summary: "Stream {{ $labels.stream }} of {{ $labels.job_name }} fails to update."

      - alert: EigenstreamOrthogonalityLost
        expr: eigenstream_subspace_orthogonality_defect > 1e-4
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "The basis of {{ $labels.stream }} in {{ $labels.job_name }} is not orthonormal."

      - alert: EigenstreamPushesRefused
        expr: increase(eigenstream_pushes_total{outcome="refused"}[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The server at {{ $labels.instance }} is refusing pushes."

      - alert: EigenstreamPushesDeferred
        expr: increase(eigenstream_pushes_total{outcome="deferred"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The server at {{ $labels.instance }} keeps running short of room for pushes."

      - alert: EigenstreamCheckpointOld
        expr: time() - eigenstream_last_checkpoint_timestamp_seconds > 300
        labels: {severity: page}
        annotations:
          summary: "The server at {{ $labels.instance }} has not saved for five minutes."
