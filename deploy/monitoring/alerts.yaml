# Each alert has an entry under its name in docs/tasks/alerts.md, which says what to do.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: howdah
spec:
  groups:
    - name: howdah.availability
      rules:
        - alert: HowdahNoPrimary
          expr: |
            group by (namespace, pg_cluster) (up{job="howdah"})
            unless on (namespace, pg_cluster) howdah_primary == 1
            unless on (namespace, pg_cluster) howdah_phase{phase="Initializing"}
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.namespace }}/{{ $labels.pg_cluster }} has no primary that admits clients."
            runbook: docs/tasks/alerts.md#howdahnoprimary
        - alert: HowdahWritesBlocked
          expr: howdah_phase{phase="Blocked"}
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "Commits wait on {{ $labels.instance }}, because too few standbys answer."
            runbook: docs/tasks/alerts.md#howdahwritesblocked
        - alert: HowdahInstanceUnreachable
          expr: up{job="howdah"} == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "The agent of {{ $labels.instance }} cannot be scraped."
            runbook: docs/tasks/alerts.md#howdahinstanceunreachable
        - alert: HowdahPostgresDown
          expr: |
            pg_up{job="howdah"} == 0
            unless on (instance) howdah_phase{phase=~"Cloning|Rewinding"}
            unless on (namespace, pg_cluster) howdah_phase{phase="Initializing"}
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "PostgreSQL does not answer on {{ $labels.instance }}."
            runbook: docs/tasks/alerts.md#howdahpostgresdown
        - alert: HowdahTooFewVoters
          expr: max by (namespace, pg_cluster) (howdah_instances - howdah_voters and howdah_primary == 1) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.namespace }}/{{ $labels.pg_cluster }} is short of {{ $value }} of its voters."
            runbook: docs/tasks/alerts.md#howdahtoofewvoters
        - alert: HowdahStandbyLagging
          expr: howdah_standby_lag_seconds > 60
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.namespace }}/{{ $labels.standby }} is {{ $value | humanizeDuration }} behind its primary."
            runbook: docs/tasks/alerts.md#howdahstandbylagging
        - alert: HowdahSourceFailing
          expr: max by (namespace, pg_cluster) (howdah_source_failing) == 1
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "The replica {{ $labels.namespace }}/{{ $labels.pg_cluster }} does not follow its source."
            runbook: docs/tasks/alerts.md#howdahsourcefailing
        - alert: HowdahFrequentElections
          expr: max by (namespace, pg_cluster) (howdah_elections_total - min_over_time(howdah_elections_total[1h])) > 3
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.namespace }}/{{ $labels.pg_cluster }} has had {{ $value }} elections within an hour."
            runbook: docs/tasks/alerts.md#howdahfrequentelections
    - name: howdah.storage
      rules:
        - alert: HowdahVolumeFillingUp
          expr: howdah_volume_used_ratio > 0.85
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "The {{ $labels.volume }} volume of {{ $labels.instance }} is {{ $value | humanizePercentage }} full."
            runbook: docs/tasks/alerts.md#howdahvolumefillingup
        - alert: HowdahVolumeFull
          expr: howdah_volume_full == 1
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "The {{ $labels.volume }} volume of {{ $labels.instance }} is full."
            runbook: docs/tasks/alerts.md#howdahvolumefull
        - alert: HowdahSlotHoldsWal
          expr: |
            pg_replication_slots_pg_wal_lsn_diff{job="howdah", slot_name!~"howdah_.*"}
            / on (instance) group_left pg_settings_max_slot_wal_keep_size_bytes{job="howdah"} > 0.5
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "The slot {{ $labels.slot_name }} on {{ $labels.instance }} holds {{ $value | humanizePercentage }} of the WAL that it may."
            runbook: docs/tasks/alerts.md#howdahslotholdswal
        - alert: HowdahChecksumFailures
          expr: howdah_checksum_failures_total > 0
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.instance }} has read damaged pages."
            runbook: docs/tasks/alerts.md#howdahchecksumfailures
    - name: howdah.backups
      rules:
        - alert: HowdahArchivingFails
          expr: howdah_archive_failing == 1
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.namespace }}/{{ $labels.pg_cluster }} cannot use its repository."
            runbook: docs/tasks/alerts.md#howdaharchivingfails
        - alert: HowdahArchiveLate
          expr: howdah_archive_delay_seconds > 900
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "WAL of {{ $labels.namespace }}/{{ $labels.pg_cluster }} has waited {{ $value | humanizeDuration }} to be archived."
            runbook: docs/tasks/alerts.md#howdaharchivelate
        - alert: HowdahNotRestorable
          expr: max by (namespace, pg_cluster) (howdah_restorable) == 0
          for: 3h
          labels: {severity: critical}
          annotations:
            summary: "No backup of {{ $labels.namespace }}/{{ $labels.pg_cluster }} reaches the end of its archive."
            runbook: docs/tasks/alerts.md#howdahnotrestorable
        - alert: HowdahBackupTooOld
          expr: time() - howdah_last_backup_timestamp_seconds > 50 * 3600
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "The newest backup of {{ $labels.namespace }}/{{ $labels.pg_cluster }} is {{ $value | humanizeDuration }} old."
            runbook: docs/tasks/alerts.md#howdahbackuptooold
        - alert: HowdahDrillFailed
          expr: howdah_last_drill_failed == 1
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "The last drill could not restore {{ $labels.namespace }}/{{ $labels.pg_cluster }}."
            runbook: docs/tasks/alerts.md#howdahdrillfailed
        - alert: HowdahDrillTooOld
          expr: |
            time() - (
              howdah_last_good_drill_timestamp_seconds
              or (howdah_restorable_from_timestamp_seconds and howdah_last_drill_failed)
            ) > 15 * 86400
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "No drill of {{ $labels.namespace }}/{{ $labels.pg_cluster }} has passed for {{ $value | humanizeDuration }}."
            runbook: docs/tasks/alerts.md#howdahdrilltooold
    - name: howdah.workload
      rules:
        - alert: HowdahConnectionsRunningOut
          expr: |
            sum without (datname, state, usename, application_name, backend_type, wait_event_type, wait_event)
              (pg_stat_activity_count{job="howdah", backend_type="client backend"})
            / pg_settings_max_connections{job="howdah"} > 0.8
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of max_connections."
            runbook: docs/tasks/alerts.md#howdahconnectionsrunningout
        - alert: HowdahLongTransaction
          expr: |
            max by (namespace, pg_cluster, instance, pod, datname)
              (pg_stat_activity_max_tx_duration{job="howdah", backend_type="client backend"}) > 3600
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: "A transaction in {{ $labels.datname }} on {{ $labels.instance }} has been open for {{ $value | humanizeDuration }}."
            runbook: docs/tasks/alerts.md#howdahlongtransaction
        - alert: HowdahWraparound
          expr: |
            max by (namespace, pg_cluster, datname)
              ({job="howdah", __name__=~"pg_database_wraparound_age_dat(frozenxid|minmxid)_seconds"}) > 1e9
          for: 15m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.datname }} in {{ $labels.namespace }}/{{ $labels.pg_cluster }} has rows that are {{ $value | humanize }} transactions old and not frozen."
            runbook: docs/tasks/alerts.md#howdahwraparound
