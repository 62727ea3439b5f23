# For `promtool test rules`. A series has one value a minute.
rule_files: [../../../packaging/prometheus/lockstep.rules.yml]
evaluation_interval: 1m

tests:
  - name: a blocked rollout raises one alert, which survives a failover and ends when unblocked
    interval: 1m
    input_series:
      - series: lockstep_rollout_motion{job="f", instance="1", dataset="index", motion="blocked"}
        values: 1x3 stale
      - series: lockstep_rollout_motion{job="f", instance="2", dataset="index", motion="blocked"}
        values: 1x9 0x5
      - series: lockstep_rollout_motion{job="f", instance="2", dataset="brief", motion="blocked"}
        values: 1x3 0x11
    alert_rule_test:
      - {alertname: LockstepRolloutStuck, eval_time: 4m}
      - alertname: LockstepRolloutStuck
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: f, dataset: index, severity: critical, cause: blocked}
            exp_annotations:
              summary: index needs a person to finish its rollout
              description: "`lockstep status index` says why, and what frees it."
      - {alertname: LockstepRolloutStuck, eval_time: 10m}

  - name: a rollout is stuck after half an hour without progress, but not while it swaps or fetches
    interval: 1m
    input_series:
      - {series: 'lockstep_rollout_motion{job="f", dataset="index", motion="moving"}', values: 1x90}
      - {series: 'lockstep_nodes_done{job="f", dataset="index", service="a"}', values: 0+1x10 10x80}
      - {series: 'lockstep_rollout_motion{job="f", dataset="slow", motion="moving"}', values: 1x90}
      - {series: 'lockstep_nodes_done{job="f", dataset="slow", service="a"}', values: 0x24 1x24 2x24 3x24}
      - {series: 'lockstep_nodes_done{job="f", dataset="slow", service="b"}', values: 0x90}
      - {series: 'lockstep_rollout_motion{job="f", dataset="large", motion="moving"}', values: 1x90}
      - {series: 'lockstep_fetch_remaining_bytes{job="f", dataset="large", service="a"}', values: 900-10x90}
      - {series: 'lockstep_rollout_motion{job="f", dataset="by_hook", motion="moving"}', values: 1x90}
      - {series: 'lockstep_nodes{job="f", dataset="by_hook", service="a", state="fetching"}', values: 90-1x90}
    alert_rule_test:
      - {alertname: LockstepRolloutStuck, eval_time: 38m}
      - alertname: LockstepRolloutStuck
        eval_time: 41m
        exp_alerts: &no_progress
          - exp_labels: {job: f, dataset: index, severity: critical, cause: no_progress}
            exp_annotations:
              summary: The rollout of index has stopped fetching and swapping
              description: "`lockstep status index` says what it is waiting for."
      - {alertname: LockstepRolloutStuck, eval_time: 74m, exp_alerts: *no_progress}

  - name: periodic agent restarts do not count as progress
    interval: 1m
    input_series:
      - {series: 'lockstep_rollout_motion{job="f", dataset="index", motion="moving"}', values: 1x47}
      - {series: 'lockstep_nodes_done{job="f", dataset="index", service="a"}', values: 50x14 49 50x14 49 50x14 49}
      - {series: 'lockstep_nodes{job="f", dataset="index", service="a", state="fetching"}', values: 0x14 1 0x14 1 0x14 1}
    alert_rule_test:
      - {alertname: LockstepRolloutStuck, eval_time: 47m, exp_alerts: *no_progress}

  - name: capacity below the floor alerts even without a rollout, unless it is brief
    interval: 1m
    input_series:
      - {series: 'lockstep_below_floor{job="f", instance="1", dataset="index"}', values: 1x5}
      - {series: 'lockstep_below_floor{job="f", instance="1", dataset="brief"}', values: 0 0 1 1 0 0}
    alert_rule_test:
      - alertname: LockstepBelowFloor
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: f, dataset: index, severity: critical}
            exp_annotations:
              summary: index has too few nodes in service
              description: "`lockstep status index` names those that are down."

  - name: a pause, a canary hold or a window is never stuck, but a day-long pause warns
    interval: 1m
    input_series:
      - {series: 'lockstep_rollout_motion{job="f", dataset="index", motion="parked"}', values: 1x1500}
      - {series: 'lockstep_rollout_motion{job="f", dataset="index", motion="moving"}', values: 0x1500}
      - {series: 'lockstep_rollout_motion{job="f", dataset="index", motion="blocked"}', values: 0x1500}
      - {series: 'lockstep_nodes_done{job="f", dataset="index", service="a"}', values: 1x1500}
      - {series: 'lockstep_rollout_motion{job="f", dataset="weekly", motion="waiting"}', values: 1x1500}
      - {series: 'lockstep_rollout_motion{job="f", dataset="weekly", motion="parked"}', values: 0x1500}
    alert_rule_test:
      - {alertname: LockstepRolloutStuck, eval_time: 25h}
      - {alertname: LockstepRolloutForgotten, eval_time: 23h}
      - alertname: LockstepRolloutForgotten
        eval_time: 25h
        exp_alerts:
          - exp_labels: {job: f, dataset: index, severity: warning}
            exp_annotations:
              summary: The rollout of index has been paused or held for a day
              description: "`lockstep resume index` lets it go on."

  - name: a leader handover raises no alert, but only standbys or no coordinator does
    interval: 1m
    input_series:
      - {series: 'lockstep_leader{job="handover", instance="1"}', values: 1x4 stale}
      - {series: 'lockstep_leader{job="handover", instance="2"}', values: 0x5 1x20}
      - {series: 'lockstep_leader{job="standbys", instance="1"}', values: 1x4 0x20}
      - {series: 'lockstep_leader{job="gone", instance="1"}', values: 1x4 stale}
    alert_rule_test:
      - {alertname: LockstepNoLeader, eval_time: 6m}
      - alertname: LockstepNoLeader
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: standbys, severity: critical}
            exp_annotations: &no_leader
              summary: No Lockstep coordinator leads
              description: Services keep serving, but no rollout or route moves. Check `lockstep serve` and ZooKeeper.
          - {exp_labels: {job: gone, severity: critical}, exp_annotations: *no_leader}

  - name: no coordinator has ever been scraped
    interval: 1m
    alert_rule_test:
      - alertname: LockstepNoLeader
        eval_time: 3m
        exp_alerts: [{exp_labels: {severity: critical}, exp_annotations: *no_leader}]

  - name: a node that stays outdated raises an alert, but one that catches up does not
    interval: 1m
    input_series:
      - {series: 'lockstep_nodes_left_behind{job="f", instance="1", dataset="index", service="a"}', values: 2x20 0x5}
      - {series: 'lockstep_nodes_left_behind{job="f", instance="2", dataset="index", service="a"}', values: 2x20 0x5}
      - {series: 'lockstep_nodes_left_behind{job="f", instance="1", dataset="index", service="b"}', values: 1x10 0x15}
    alert_rule_test:
      - {alertname: LockstepNodeLeftBehind, eval_time: 10m}
      - alertname: LockstepNodeLeftBehind
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: f, dataset: index, service: a, severity: warning}
            exp_annotations:
              summary: index has left 2 of the nodes of a behind
              description: "`lockstep status index` names them."
      - {alertname: LockstepNodeLeftBehind, eval_time: 22m}

  - name: one coordinator that reports on the fleet is enough
    interval: 1m
    input_series:
      - {series: 'lockstep_leader{job="seen", instance="1"}', values: 1x15}
      - {series: 'lockstep_coordinators{job="seen", instance="2"}', values: 2x15}
      - {series: 'lockstep_leader{job="unseen", instance="1"}', values: 1x15}
    alert_rule_test:
      - {alertname: LockstepFleetUnseen, eval_time: 9m}
      - alertname: LockstepFleetUnseen
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: unseen, severity: warning}
            exp_annotations:
              summary: No Lockstep coordinator reports on the fleet
              description: One leads, but none can read the fleet for /metrics. ZooKeeper may be slow, or out of connections.
