# Rules aggregate by job, because a service has two instances while KubeRay replaces its cluster.
groups:
  - name: taxastream-service
    rules:
      - alert: TaxastreamDown
        # Unlike `up == 0`, this also fires when discovery finds no target.
        expr: absent(up{job="taxastream"} == 1)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The service cannot be scraped. Check that it runs, and that Prometheus has its token.

      - alert: TaxastreamUnhealthy
        expr: max by (job) (taxastream_healthy) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The service reports that it is unhealthy. Its log has the cause.

      - alert: TaxastreamStalled
        # A camera that sends nothing leaves no lag, so a quiet night does not fire this.
        expr: |
          max by (job) (min_over_time(taxastream_lag_messages[10m])) > 0
          unless sum by (job) (increase(taxastream_images_total[10m])) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Images wait in Kafka and none are stored. Check the storage and the replicas.

      - alert: TaxastreamLagGrowing
        # A large upload also makes a backlog, but one that shrinks.
        expr: max by (job) (taxastream_lag_messages > 10000 and deriv(taxastream_lag_messages[15m]) > 0)
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: Images arrive faster than they are classified. Add replicas before Kafka deletes any.

      - alert: TaxastreamFaults
        # One fault leaves the window before `for` has elapsed. Only repeated ones fire this.
        expr: sum by (job) (increase(taxastream_faults_total[15m])) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: Batches keep failing and are retried. The log has the cause.

  - name: taxastream-quality
    rules:
      - alert: TaxastreamManyRejects
        # Files that are sent again are left out, or they would hide the rejects among the new ones.
        expr: |
          (sum by (job) (increase(taxastream_images_total{outcome="rejected"}[1h])) >= 10)
          / sum by (job) (increase(taxastream_images_total{outcome=~"classified|rejected"}[1h]))
          > 0.05
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Over 5% of the last hour's inputs are rejects. The view open_rejects has the reasons.

      - alert: TaxastreamAgreementDropped
        # Each model and site has its own level, so the measure is the service's own past week.
        expr: |
          sum by (job) (increase(taxastream_quorum_agreement_total[6h]))
          / (sum by (job) (increase(taxastream_images_total{outcome="classified"}[6h])) >= 200)
          <
          sum by (job) (increase(taxastream_quorum_agreement_total[7d] offset 6h))
          / (sum by (job) (increase(taxastream_images_total{outcome="classified"}[7d] offset 6h)) >= 200)
          - 0.1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: The members agree less than in the past week. Look for fouled optics or a new organism.

      - alert: TaxastreamAuditsChangeLabels
        # The aim is 0.2%. Changes are rare counts, so allow three standard deviations and one more.
        expr: |
          sum by (job) (increase(taxastream_audit_changes_total[1d]))
          > 0.002 * sum by (job) (increase(taxastream_audits_total[1d]))
          + 3 * sqrt(0.002 * sum by (job) (increase(taxastream_audits_total[1d])))
          + 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: Spot checks change the first tier's label too often. Retrain, or set cascade = false.
