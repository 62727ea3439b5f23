# Alerts on the coordinators' /metrics; docs/operate.md explains them. Scrape every coordinator,
# with one job for each fleet. They all report the same fleet, so each rule takes the maximum.
groups:
  - name: lockstep
    rules:
      - alert: LockstepBelowFloor
        expr: max by (job, dataset) (lockstep_below_floor) == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.dataset }} has too few nodes in service"
          description: "`lockstep status {{ $labels.dataset }}` names those that are down."

      - alert: LockstepRolloutStuck
        expr: max by (job, dataset) (lockstep_rollout_motion{motion="blocked"}) == 1
        for: 5m
        labels:
          severity: critical
          cause: blocked
        annotations:
          summary: "{{ $labels.dataset }} needs a person to finish its rollout"
          description: "`lockstep status {{ $labels.dataset }}` says why, and what frees it."

      # Thirty minutes in all. Raise it if one swap or fetch hook may take longer. An agent
      # that restarts changes these counts briefly, so only their best values are compared.
      - alert: LockstepRolloutStuck
        expr: |
          max by (job, dataset) (lockstep_rollout_motion{motion="moving"}) == 1
            unless on (job, dataset) max_over_time(lockstep_nodes_done[10m])
              != max_over_time(lockstep_nodes_done[10m] offset 10m)
            unless on (job, dataset) min_over_time(lockstep_nodes{state="fetching"}[10m])
              != min_over_time(lockstep_nodes{state="fetching"}[10m] offset 10m)
            unless on (job, dataset) min_over_time(lockstep_fetch_remaining_bytes[10m])
              != min_over_time(lockstep_fetch_remaining_bytes[10m] offset 10m)
        for: 20m
        labels:
          severity: critical
          cause: no_progress
        annotations:
          summary: "The rollout of {{ $labels.dataset }} has stopped fetching and swapping"
          description: "`lockstep status {{ $labels.dataset }}` says what it is waiting for."

      # A pause or a manual canary hold is deliberate, so this alert is only a warning.
      - alert: LockstepRolloutForgotten
        expr: max by (job, dataset) (lockstep_rollout_motion{motion="parked"}) == 1
        for: 24h
        labels:
          severity: warning
        annotations:
          summary: "The rollout of {{ $labels.dataset }} has been paused or held for a day"
          description: "`lockstep resume {{ $labels.dataset }}` lets it go on."

      # last_over_time keeps the job label of a fleet whose coordinators have all stopped.
      - alert: LockstepNoLeader
        expr: |
          (group by (job) (last_over_time(lockstep_leader[1d])) unless on (job) lockstep_leader == 1)
            or absent_over_time(lockstep_leader[1d])
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No Lockstep coordinator leads
          description: Services keep serving, but no rollout or route moves. Check `lockstep serve` and ZooKeeper.

      - alert: LockstepNodeLeftBehind
        expr: max by (job, dataset, service) (lockstep_nodes_left_behind) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.dataset }} has left {{ $value }} of the nodes of {{ $labels.service }} behind"
          description: "`lockstep status {{ $labels.dataset }}` names them."

      # Without the fleet's metrics, the rules above can never fire.
      - alert: LockstepFleetUnseen
        expr: max by (job) (lockstep_leader) == 1 unless on (job) lockstep_coordinators
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: No Lockstep coordinator reports on the fleet
          description: One leads, but none can read the fleet for /metrics. ZooKeeper may be slow, or out of connections.
