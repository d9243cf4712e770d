# promtool test rules alerts_test.yaml
# Each case lists every alert that fires, so it also shows that the others stay quiet.
rule_files:
  - alerts.yaml
evaluation_interval: 1m

tests:
  - name: a busy, healthy service
    interval: 1m
    input_series:
      - &up {series: 'up{job="taxastream"}', values: 1x2000}
      - {series: 'taxastream_healthy{job="taxastream"}', values: 1x600}
      - {series: 'taxastream_lag_messages{job="taxastream"}', values: 300x600}
      - &classified {series: 'taxastream_images_total{job="taxastream",outcome="classified"}', values: 0+1000x600}
      - {series: 'taxastream_images_total{job="taxastream",outcome="rejected"}', values: 0+10x600}
      - {series: 'taxastream_quorum_agreement_total{job="taxastream"}', values: 0+900x600}
      - {series: 'taxastream_audits_total{job="taxastream"}', values: 0+20x600}
      - {series: 'taxastream_audit_changes_total{job="taxastream"}', values: 0+0.04x600}
      - {series: 'taxastream_faults_total{job="taxastream"}', values: 0x600}
    promql_expr_test:
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10h
        exp_samples: []

  - name: a restart is quiet, and an outage is not
    interval: 1m
    input_series:
      - {series: 'up{job="taxastream"}', values: 1x9 0x2 1x9 0x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 12m, exp_samples: []}
      - {expr: *firing, eval_time: 30m, exp_samples: [{labels: '{alertname="TaxastreamDown"}', value: 1}]}

  - name: no target at all
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: [{labels: '{alertname="TaxastreamDown"}', value: 1}]}

  - name: unhealthy
    interval: 1m
    input_series:
      - *up
      - {series: 'taxastream_healthy{job="taxastream"}', values: 1x9 0x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 12m, exp_samples: []}
      - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="TaxastreamUnhealthy"}', value: 1}]}

  - name: a quiet night, then images that nobody takes
    interval: 1m
    input_series:
      - *up
      - {series: 'taxastream_lag_messages{job="taxastream"}', values: 0x60 40x30}
      - {series: 'taxastream_images_total{job="taxastream",outcome="classified"}', values: 500x90}
    promql_expr_test:
      - {expr: *firing, eval_time: 65m, exp_samples: []}
      - {expr: *firing, eval_time: 80m, exp_samples: [{labels: '{alertname="TaxastreamStalled"}', value: 1}]}

  - name: a large upload that drains, then a lag that grows
    interval: 1m
    input_series:
      - *up
      - *classified
      - {series: 'taxastream_lag_messages{job="taxastream"}', values: 0x9 90000-1000x59 30000+500x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 45m, exp_samples: []}
      - {expr: *firing, eval_time: 2h, exp_samples: [{labels: '{alertname="TaxastreamLagGrowing"}', value: 1}]}

  - name: one fault, then one after another
    interval: 1m
    input_series:
      - *up
      - {series: 'taxastream_faults_total{job="taxastream"}', values: 0x9 1x49 1+1x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 45m, exp_samples: []}
      - {expr: *firing, eval_time: 100m, exp_samples: [{labels: '{alertname="TaxastreamFaults"}', value: 1}]}

  - name: rejects, while old files are sent again
    interval: 1m
    input_series:
      - *up
      - *classified
      - {series: 'taxastream_images_total{job="taxastream",outcome="rejected"}', values: 0+100x60}
      - {series: 'taxastream_images_total{job="taxastream",outcome="already_stored"}', values: 0+9000x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 1h, exp_samples: [{labels: '{alertname="TaxastreamManyRejects"}', value: 1}]}

  - name: a camera trap's few images prove nothing
    interval: 1m
    input_series:
      - *up
      - {series: 'taxastream_images_total{job="taxastream",outcome="classified"}', values: 0+1000x720 720000+0.1x720}
      - {series: 'taxastream_quorum_agreement_total{job="taxastream"}', values: 0+900x720 648000+0.03x720}
      - {series: 'taxastream_images_total{job="taxastream",outcome="rejected"}', values: 0+0.05x1440}
      - {series: 'taxastream_audits_total{job="taxastream"}', values: 0+0.01x1440}
      - {series: 'taxastream_audit_changes_total{job="taxastream"}', values: 0x720 1x720}
    promql_expr_test:
      - {expr: *firing, eval_time: 23h, exp_samples: []}

  - name: agreement falls from 0.9 to 0.6, across a restart
    interval: 1m
    input_series:
      - *up
      - {series: 'taxastream_images_total{job="taxastream",outcome="classified"}', values: 0+100x1440 0+100x360}
      - {series: 'taxastream_quorum_agreement_total{job="taxastream"}', values: 0+90x1440 0+60x360}
    promql_expr_test:
      - {expr: *firing, eval_time: 25h, exp_samples: []}
      - expr: *firing
        eval_time: 29h
        exp_samples: [{labels: '{alertname="TaxastreamAgreementDropped"}', value: 1}]

  - name: audits change 0.5% of the labels
    interval: 1m
    input_series:
      - *up
      - {series: 'taxastream_audits_total{job="taxastream"}', values: 0+20x600}
      - {series: 'taxastream_audit_changes_total{job="taxastream"}', values: 0+0.1x600}
    promql_expr_test:
      - expr: *firing
        eval_time: 10h
        exp_samples: [{labels: '{alertname="TaxastreamAuditsChangeLabels"}', value: 1}]
